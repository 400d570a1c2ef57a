"""Launches on a running Ray cluster that is small, busy or still growing. Their models need eager attention."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

from tests.support import reference
from tests.support.configs import config_with
from tests.support.families import save_family
from tests.support.runs import ACTOR, GREEDY, REWARD, ROLLOUT, SUPPORT, TEACHER, TINY, require_isolation
from tests.support.tiny_models import load_model
from verl_opd.integration.launch.start import hooked_in_a_running_ray
from verl_opd.integration.launch.waiting import Waits
from verl_opd.integration.plugin import PRESET_ENV

pytestmark = [pytest.mark.e2e, pytest.mark.slow]


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    require_isolation()
    monkeypatch.setenv("PYTHONPATH", f"{SUPPORT}{os.pathsep}{SUPPORT.parents[1]}", prepend=os.pathsep)
    monkeypatch.setenv("SPY_FOLDER", str(tmp_path))
    monkeypatch.setenv("RAY_enable_worker_prestart", "0")
    started = Cluster()
    yield started
    ray.shutdown()
    started.shutdown()


def on(cluster):
    return f"ray_kwargs.ray_init.address={cluster.address}"


def save_pair(folder, student, teacher):
    """The two folders, and the overrides that name them."""
    pair = save_family(folder / "student", student), save_family(folder / "teacher", teacher, seed=1)
    return pair, (f"actor_rollout_ref.model.path={pair[0]}", f"{TEACHER}.model_path={pair[1]}", GREEDY)


def assert_first_step(run, pair):
    right = reference.distillation_step(*map(load_model, pair), run.first_episodes)
    assert run.first_step == pytest.approx(right, rel=1e-4)


@ray.remote
class Bystander:
    def variable(self, name):
        return os.environ.get(name)


def test_four_cpus_train_one_device_once_another_job_has_freed_it(cluster, start, tmp_path):
    cluster.add_node(num_cpus=4, num_gpus=1, include_dashboard=False)
    ray.init(cluster.address)
    held = ray.util.placement_group([{"GPU": 1, "CPU": 1}])
    ray.get(held.ready())
    others_queue = Bystander.options(name="TransferQueueController", namespace="transfer_queue").remote()
    as_on_gpus = "transfer_queue.backend.SimpleStorage.num_data_storage_units=8"
    pair, models = save_pair(tmp_path, "GPT-OSS", "Gemma 2")
    learning = ("trainer.total_training_steps=2", f"{ACTOR}.optim.lr=1e-2")
    run = start("algorithm=opd", on(cluster), as_on_gpus, "trainer.quiet=true", *models, *learning, folder=tmp_path)
    run.wait_until(lambda: "for 1 group of 1 GPU and 1 CPU on one node" in run.log)
    assert "Free in the Ray cluster: 1 node with 0 GPUs and 3 CPUs. Another job may hold the rest" in run.log
    assert Waits().news(0) is None  # that group is not this job's
    ray.util.remove_placement_group(held)
    assert list(run.wait().steps) == [1, 2] and max(run.curve("training/rollout_probs_diff_max")) < 1e-4
    assert_first_step(run, pair)
    assert ray.get(others_queue.variable.remote(PRESET_ENV)) is None  # still alive


def test_a_growing_cluster_is_awaited_and_needs_one_cpu_more_than_devices(cluster, start, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_NODE_TYPE_NAME", "head")  # as an autoscaler starts its nodes
    cluster.add_node(num_cpus=1, num_gpus=0, include_dashboard=False)
    separate = "trainer.v1.trainer_mode=separate_async", f"{ROLLOUT}.n_gpus_per_node=1"
    pair, models = save_pair(tmp_path, "Gemma 2", "GPT-OSS")
    run = start("algorithm=opd", on(cluster), *separate, *models, f"{TEACHER}.placement=pool", folder=tmp_path)
    run.wait_until(lambda: "Ray's autoscaler may add nodes" in run.log)
    cluster.add_node(num_cpus=4, num_gpus=3)
    assert list(run.wait().steps) == [1] and max(run.curve("training/rollout_probs_diff_max")) < 1e-4
    assert_first_step(run, pair)


def test_each_command_refuses_too_small_a_cluster_and_generate_runs_on_the_least(cluster, start, tiny, warm, tmp_path):
    cluster.add_node(num_cpus=2, num_gpus=2, include_dashboard=False)
    has = "The Ray cluster has 1 node with 2 GPUs and 2 CPUs."
    log = start("algorithm=opd", on(cluster), "trainer.n_gpus_per_node=4").wait(expect_success=False).log
    assert "needs 4 GPUs" in log and has in log and "Traceback" not in log

    launch = [
        *("algorithm=opd", "hardware=cpu", *TINY, on(cluster), f"trainer.default_local_dir={tmp_path}"),
        *(f"actor_rollout_ref.model.path={tiny.student}", f"{TEACHER}.model_path={tiny.teacher}"),
        *(f"data.train_files={tiny.data}", f"data.val_files={tiny.data}", *REWARD),
        f"ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(warm)}'",
    ]

    def verl_opd(command, devices):
        program = [*warm, Path(sys.executable).with_name("verl-opd"), *command]
        arguments = [*launch, f"trainer.n_gpus_per_node={devices}"]
        return subprocess.run([*program, *arguments], capture_output=True, text=True, timeout=600)

    generate = ["generate", tmp_path / "answers.parquet"]
    for command in (["eval"], generate):
        refused = verl_opd(command, devices=2)
        assert refused.returncode == 1 and "needs at least 3 CPUs" in refused.stderr and has in refused.stderr
    for command in (["eval"], generate):
        done = verl_opd(command, devices=1)
        assert done.returncode == 0, done.stderr[-4000:]


def test_an_actor_that_waits_is_named_and_a_scripts_own_ray_gets_the_hooks(cluster):
    cluster.add_node(num_cpus=1, include_dashboard=False)
    ray.init(cluster.address)
    with hooked_in_a_running_ray(config_with("algorithm=opd"), Bystander):
        runner = Bystander.options(num_cpus=1).remote()
    assert ray.get(runner.variable.remote(PRESET_ENV), timeout=600) == "1"

    waiting, waits = Bystander.remote(), Waits()
    while not waits._pending_actors():  # Ray registers it in the background
        time.sleep(0.1)
    first, later, again, much_later = map(waits.news, (0, 200, 300, 600))
    assert first is None and again is None and "600 s" in much_later
    assert "200 s for 1 × Bystander to get a process. Free in the Ray cluster: 1 node with 0 GPUs and 0 CPUs" in later
    ray.kill(runner)
    assert ray.get(waiting.variable.remote(PRESET_ENV), timeout=600) is None
