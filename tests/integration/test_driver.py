"""The adapter between verl's trainer and a run, on a queue in this process."""

from types import SimpleNamespace

import pytest
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.core_algos import AdaptiveKLController
from verl.utils.tensordict_utils import get_tensordict

from tests.support.batches import training_loss
from verl_opd.errors import UserError
from verl_opd.integration.batch.batch_layout import GIVEN
from verl_opd.integration.driver import building, given_rows, passes, rewards
from verl_opd.runs.states import RunState
from verl_opd.training.host import RowCounts


@pytest.fixture
def rows(monkeypatch):
    """Two episodes of which the first has two outputs, a given answer, and a padding row with that answer's fields."""
    keys = ["a_0_0", "a_0_1", "a_1_0", "b_0_0", "pad_0_0"]
    stored = {
        key: {"rm_scores": torch.tensor([0.0, row + 1]), "extra_fields": {}, GIVEN: torch.tensor([int(row > 2)])}
        for row, key in enumerate(keys)
    }

    def get(keys, partition_id, select_fields):
        columns = {name: [stored[key][name] for key in keys] for name in select_fields if name in stored[keys[0]]}
        return get_tensordict({n: each if n == "extra_fields" else torch.stack(each) for n, each in columns.items()})

    def put(keys, partition_id, fields):
        for name in fields.keys():  # noqa: SIM118
            for key, value in zip(keys, fields[name], strict=True):
                stored[key][name] = value

    monkeypatch.setattr(tq, "kv_batch_get", get)
    monkeypatch.setattr(tq, "kv_batch_put", put)
    monkeypatch.setattr(tq, "kv_clear", lambda keys, partition_id: [stored.pop(key) for key in keys])
    tags = [{"is_padding": key.startswith("pad")} for key in keys]
    return SimpleNamespace(stored=stored, batch=KVBatchMeta(partition_id="train", keys=keys, tags=tags))


def test_given_and_padding_rows_are_told_apart_and_hidden_from_verls_metrics(rows):
    assert given_rows.count(rows.batch) == RowCounts(sampled=3, given=1)
    assert [tag["is_padding"] for tag in given_rows.as_padding(rows.batch).tags] == [False] * 3 + [True] * 2
    assert rewards.of_scored_rows(rows.batch) == {"critic/score": [1, 2, 3], "critic/rewards": [1, 2, 3]}


@pytest.mark.parametrize("stays", [True, False])
def test_a_colocated_reward_that_fails_costs_its_whole_episode_and_no_other(rows, stays):
    told, scored = [], SimpleNamespace(batch={"rm_scores": torch.tensor([[1], [torch.nan], [3], [4], [5]])})
    manager = SimpleNamespace(compute_rm_score=lambda data: scored, failures=["", "It raised.", "", "", ""])
    of_batch = rewards.BatchRewards(SimpleNamespace(rewards_failed=lambda failures: told.extend(failures) or stays))
    of_batch.watch(manager)
    of_batch.batch = rows.batch
    values = manager.compute_rm_score(None).batch["rm_scores"].flatten().tolist()
    kept = of_batch.without_failed_rows(rows.batch)
    assert told == ["It raised."] and kept.keys == list(rows.stored) == rows.batch.keys[0 if stays else 2 :]
    assert rewards.of_scored_rows(kept)["critic/score"] == [3] and values[2:] == [3, 4, 5]
    assert values[:2] == [0, 0] or not stays
    assert of_batch.without_failed_rows(kept) is kept


def test_an_adaptive_kl_penalty_goes_on_after_a_resume_as_in_verls_unbroken_controller(rows, monkeypatch, tmp_path):
    def advantage_fields(data, keys, algorithm, spec, controller):
        used = controller.value
        controller.update(current_kl=1.0, n_steps=8)
        return {"advantages": torch.nested.as_nested_tensor([torch.ones(1)] * 5, layout=torch.jagged)}, {"beta": used}

    spec = training_loss("algorithm=opd_grpo").spec

    def launch(steps):
        config = OmegaConf.create({"algorithm": {"kl_ctrl": {"kl_coef": 0.5}}})
        trainer = SimpleNamespace(config=config, kl_ctrl_in_reward=AdaptiveKLController(0.5, 0.1, 16))
        run = SimpleNamespace(state=RunState(), updater=SimpleNamespace(note_advantages=lambda are_all_zero: None))
        run.state.load(tmp_path)
        for _ in range(steps):
            passes.advantages(trainer, spec, run, rows.batch, metrics := {})
            yield metrics["beta"]
        run.state.save(tmp_path)

    monkeypatch.setattr(passes.reward_advantages, "advantage_fields", advantage_fields)
    assert [*launch(2), *launch(2)] == pytest.approx([0.5, 0.55, 0.605, 0.6655])


def test_an_environment_on_loopback_stops_a_run_on_a_larger_cluster(monkeypatch):
    node, spec = {"Alive": True, "Resources": {"CPU": 2}}, SimpleNamespace(app="game:app")
    monkeypatch.setattr(building.ray, "nodes", lambda: [node, node | {"Alive": False}, node | {"Resources": {}}])
    building._require_one_node_for_own_environment(spec)
    monkeypatch.setattr(building.ray, "nodes", lambda: [node, node])
    with pytest.raises(UserError, match="served on one machine's loopback, and this Ray cluster has 2 nodes"):
        building._require_one_node_for_own_environment(spec)
