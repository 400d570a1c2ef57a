"""`verl-opd selftest` passes where training is right, and planted faults fail the checks that name them."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.runs import ACTOR, TEACHER, processes_in
from tests.support.selftests import Selftest

pytestmark = [pytest.mark.e2e, pytest.mark.slow]
KERNELS = {"kernel values", "kernel gradients"}
OTHERS = {"prompts", "packing", "teacher", "loss", "gradient", "weights", "resume"}
OTHERS |= {"sampler log-probs", "sampler weights", "resumed sampler"}
MEGATRON = ("model_engine=megatron", "trainer.n_gpus_per_node=2")
ON_KERNELS = "actor_rollout_ref.model.external_lib=interpreter_as_gpu"
PLANTED = "actor_rollout_ref.model.external_lib=planted_faults"


@pytest.fixture
def selftest(tmp_path, request):
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # short, for Ray's sockets

        def start(*overrides, cold=False, **options):
            warm = "warm_megatron" if "model_engine=megatron" in overrides else "warm"
            python = None if cold else request.getfixturevalue(warm)
            run = Selftest(tmp_path, temporary, ("hardware=cpu", *overrides), python, **options)
            request.addfinalizer(run.process.terminate)
            return run

        yield start


@pytest.fixture
def interpreted_triton():
    folder = next(Path(sys.prefix).glob("triton-*"), None)
    if not folder:
        pytest.skip("make test-kernels installs Triton")
    return {"PYTHONPATH": str(folder), "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}


def test_it_passes_on_a_users_whole_launch_with_the_kernels_and_leaves_nothing(selftest, interpreted_triton):
    launch = (
        "recipe=demo",
        "data.train_files=nowhere.parquet",
        "+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=hf_x",
    )
    run = selftest(*launch, ON_KERNELS, cold=True, env=interpreted_triton).wait()
    assert run.checks("ok") == OTHERS | KERNELS
    assert "Not used: data.train_files" in run.output and "HF_TOKEN=<hidden>" in run.output
    assert "verl 0.9.1" in run.output and "Devices: 1 × CPU" in run.output and run.output.endswith("Passed.\n")
    run.assert_nothing_is_left()


def test_it_passes_in_bf16_on_two_nodes_with_lora_and_a_pool(selftest):
    overrides = (f"{ACTOR}.fsdp_config.param_offload=true", "actor_rollout_ref.model.lora_rank=16")
    run = selftest("algorithm=opd", *overrides, f"{TEACHER}.placement=pool", simulate=["--bf16", "--nodes", "2"]).wait()
    assert (run.checks("ok"), run.checks("skipped")) == (OTHERS, KERNELS) and "training in bfloat16" in run.output


def test_it_passes_in_an_async_run_on_megatrons_experts(selftest):
    overrides = (f"{ACTOR}.megatron.expert_model_parallel_size=2", "trainer.v1.trainer_mode=colocate_async")
    run = selftest("algorithm=opd", *MEGATRON, *overrides, simulate=[]).wait()
    assert run.checks("ok") == OTHERS - {"resumed sampler"} and "training in float32" in run.output


def test_three_planted_faults_fail_their_checks_and_no_other(selftest):
    """Each leaves the checks of the other two alone."""
    faults = {"stale sampler": "sampler weights", "scaled gradient": "gradient", "lost optimizer": "resume"}
    run = selftest(PLANTED, "trainer.n_gpus_per_node=2", env={"PLANTED_FAULTS": ",".join(faults)}).wait(status=1)
    assert run.checks("FAILED") >= {*faults.values()} and "Passed" not in run.output
    assert run.checks("ok") >= OTHERS - {*faults.values(), "weights"}
    run.assert_nothing_is_left()


def test_a_leak_and_a_wrong_tile_fail_their_checks_and_a_later_ctrl_c_leaves_nothing(selftest, interpreted_triton):
    run = selftest(PLANTED, cold=True, env=interpreted_triton | {"PLANTED_FAULTS": "leak,wrong tile"})
    while not any(run.folder.glob("*/resumed/config.yaml")) or len(processes_in(run.folder)) < 8:
        assert run.process.poll() is None, run.output
        time.sleep(0.2)
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait(status=128 + signal.SIGINT).assert_nothing_is_left()
    assert run.checks("FAILED") >= {"packing", "kernel gradients"} and "Traceback" not in run.output
    assert run.checks("ok") >= {"prompts", "sampler weights", "kernel values"}


def test_a_launch_that_the_guards_refuse_says_why(selftest):
    run = selftest("actor_rollout_ref.rollout.tensor_model_parallel_size=3").wait(status=1)
    assert "tensor_model_parallel_size=1" in run.output and "Versions: Python" in run.output
    run.assert_nothing_is_left()
