"""What a launch reserves in Ray, and which clusters can hold it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.configs import config_with
from tests.support.runs import ROLLOUT, TEACHER
from verl_opd.config.devices import Demand, Node, Pool, demand_of_training
from verl_opd.integration.launch import cluster


def demand(*overrides):
    return demand_of_training(config_with("algorithm=opd", *overrides))


def test_small_nodes_are_enough():
    assert demand("trainer.n_gpus_per_node=1").shortage([Node(1, 4)]) is None
    assert demand().shortage([Node(8, 16)]) is None
    assert demand("trainer.nnodes=2").shortage([Node(0, 0), Node(8, 9), Node(8, 9)]) is None


def test_every_pool_is_counted_as_the_guards_leave_it(guard):
    separate = "trainer.v1.trainer_mode=separate_async", f"{ROLLOUT}.n_gpus_per_node=4"
    config = guard(*separate, f"{TEACHER}.placement=pool", "distillation.n_gpus_per_node=2").config
    assert demand_of_training(config).shortage([Node(3, 9), *[Node(1, 2)] * 4]) is None  # each server is placed alone
    assert demand_of_training(config).shortage([Node(6, 9)]) == (
        "This launch needs 7 GPUs: 1 for the student (trainer.nnodes=1 and trainer.n_gpus_per_node=1), and 2 for the "
        "teachers (distillation.nnodes=1 and distillation.n_gpus_per_node=2), and 4 for the rollouts "
        f"({ROLLOUT}.nnodes=1 and {ROLLOUT}.n_gpus_per_node=4). The Ray cluster has 1 node with 6 GPUs and 9 CPUs. "
        "Lower those keys, or add nodes."
    )
    assert demand_of_training(guard("distillation.nnodes=1", f"{TEACHER}.placement=colocated").config).devices == 1


@pytest.mark.parametrize(
    ("overrides", "nodes", "words"),
    [
        ("", [Node(1, 4)], "or set trainer.nnodes=1 trainer.n_gpus_per_node=1"),
        ("", [Node(0, 4)], "or add hardware=cpu"),
        ("", [Node(4, 16)] * 2, "must lie on one node. The Ray cluster has 2 nodes with 4 GPUs and 16 CPUs"),
        ("trainer.nnodes=3", [Node(8, 16)] * 2, "or set trainer.nnodes=2 trainer.n_gpus_per_node=8"),
        ("", [Node(8, 8), Node(0, 64)], "needs at least 9 CPUs for its 8 GPUs"),
        ("reward.reward_model.enable=true", [Node(8, 16)], "2 beside each GPU"),
        ("reward.reward_manager.name=remote", [Node(8, 64)], "takes 64, reward.num_workers squared"),
    ],
)
def test_a_shortage_is_told_with_its_numbers(overrides, nodes, words):
    assert words in demand(*overrides.split()).shortage(nodes)


def can_be_packed(groups, room):
    return not groups or any(
        free >= groups[0] and can_be_packed(groups[1:], [*room[:node], free - groups[0], *room[node + 1 :]])
        for node, free in enumerate(room)
    )


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4), st.lists(st.integers(0, 8), min_size=1, max_size=4))
def test_no_cluster_that_could_hold_the_groups_is_refused(groups, room):
    wanted = Demand(tuple(Pool("", "", 1, size, size) for size in groups))
    is_accepted = wanted.shortage([Node(devices, 64) for devices in room]) is None
    assert is_accepted >= can_be_packed(groups, room)
    if set(groups) <= {1, 2, 4, 8}:
        assert is_accepted == can_be_packed(groups, room)


@pytest.mark.parametrize(
    ("address", "asked", "present", "counted"),
    [("local", None, 4, 17), ("local", None, 96, None), ("local", 4, 96, 9), ("local", 12, 4, 12), ("a:1", 8, 4, None)],
)
def test_a_ray_of_the_launchs_own_counts_enough_cpus(monkeypatch, address, asked, present, counted):
    config = config_with("algorithm=opd", f"+ray_kwargs.ray_init.address={address}")
    config.ray_kwargs.ray_init.num_cpus = asked
    monkeypatch.setattr(cluster.utils, "get_num_cpus", lambda: present)
    cluster.count_enough_cpus(config, demand_of_training(config).cpus)
    assert config.ray_kwargs.ray_init.num_cpus == counted
