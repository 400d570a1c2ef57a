"""`verl-opd selftest` passes where training is right, and each planted fault fails the check that names it."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.runs import ACTOR, TEACHER, processes_in
from tests.support.selftests import Selftest

pytestmark = pytest.mark.e2e
KERNELS = {"kernel values", "kernel gradients"}
OTHERS = {"prompts", "packing", "teacher", "loss", "gradient", "weights", "resume"}
OTHERS |= {"sampler log-probs", "sampler weights", "resumed sampler"}
MEGATRON = ("model_engine=megatron", "trainer.n_gpus_per_node=2")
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


def test_it_passes_on_a_users_whole_launch_and_leaves_nothing(selftest):
    launch = (
        "recipe=demo",
        "data.train_files=nowhere.parquet",
        "+ray_kwargs.ray_init.runtime_env.env_vars.HF_TOKEN=hf_x",
    )
    run = selftest(*launch).wait()
    assert (run.checks("ok"), run.checks("skipped")) == (OTHERS, KERNELS)
    assert "Not used: data.train_files" in run.output and "HF_TOKEN=<hidden>" in run.output
    assert "verl 0.9.1" in run.output and "Devices: 1 × CPU" in run.output and run.output.endswith("Passed.\n")
    run.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        (["--bf16"], ()),
        (["--bf16", "--nodes", "2"], (f"{ACTOR}.fsdp_config.param_offload=true", f"{TEACHER}.placement=pool")),
        (["--bf16"], ("actor_rollout_ref.model.lora_rank=16",)),
        ([], (f"{ACTOR}.strategy=fsdp", "trainer.n_gpus_per_node=2", f"{ACTOR}.use_dynamic_bsz=false")),
        ([], ("trainer.n_gpus_per_node=2", "actor_rollout_ref.model.enable_activation_offload=true")),
        ([], (*MEGATRON, f"{ACTOR}.megatron.pipeline_model_parallel_size=2")),
        (["--bf16"], (*MEGATRON, f"{ACTOR}.megatron.tensor_model_parallel_size=2")),
        (["--bf16"], (*MEGATRON, f"{ACTOR}.megatron.expert_model_parallel_size=2")),
        (["--bf16"], ("trainer.v1.trainer_mode=colocate_async",)),
        ([], ("trainer.v1.trainer_mode=separate_async", "distillation.distillation_loss.support=full")),
    ],
    ids=[
        "bf16",
        "two_nodes",
        "lora",
        "fsdp1",
        "activations",
        "megatron_pp",
        "megatron_tp",
        "megatron_ep",
        "colocate",
        "separate",
    ],
)
def test_it_passes_on_the_stand_ins(selftest, flags, overrides):
    run = selftest("algorithm=opd", *overrides, simulate=flags).wait()
    assert run.checks("ok") >= OTHERS - {"resumed sampler"}
    assert f"training in {'bfloat16' if '--bf16' in flags else 'float32'}" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "failing", "holding"),
    [
        ("stale sampler", {"sampler weights"}, OTHERS - {"sampler weights"}),
        ("leak", {"packing"}, {"prompts", "sampler weights"}),
        ("scaled gradient", {"gradient"}, OTHERS - {"gradient", "weights"}),
        ("lost optimizer", {"resume"}, OTHERS - {"resume"}),
    ],
)
def test_a_planted_fault_fails_its_check(selftest, fault, failing, holding):
    ranks = f"trainer.n_gpus_per_node={2 if fault == 'scaled gradient' else 1}"
    run = selftest(PLANTED, ranks, env={"PLANTED_FAULT": fault}).wait(status=1)
    assert run.checks("FAILED") >= failing and run.checks("ok") >= holding and "Passed" not in run.output
    run.assert_nothing_is_left()


@pytest.mark.slow
def test_a_wrong_tile_fails_the_kernels(selftest, interpreted_triton):
    run = selftest(PLANTED, cold=True, env=interpreted_triton | {"PLANTED_FAULT": "wrong tile"}).wait(status=1)
    assert (run.checks("FAILED"), run.checks("ok")) == ({"kernel gradients"}, OTHERS | {"kernel values"})


@pytest.mark.slow
def test_a_run_on_the_interpreted_kernels_passes(selftest, interpreted_triton):
    run = selftest("actor_rollout_ref.model.external_lib=interpreter_as_gpu", cold=True, env=interpreted_triton).wait()
    assert run.checks("ok") == OTHERS | KERNELS


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_signal_leaves_nothing(selftest, stop):
    run = selftest(cold=True)
    sought = "*/unbroken/launches.jsonl" if stop is signal.SIGINT else "*/unbroken/config.yaml"
    while not any(run.folder.glob(sought)) or len(processes_in(run.folder)) < 4:
        assert run.process.poll() is None, run.output
        time.sleep(0.2)
    os.killpg(run.process.pid, stop)
    run.wait(status=128 + stop).assert_nothing_is_left()
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_a_launch_that_the_guards_refuse_says_why(selftest):
    run = selftest("actor_rollout_ref.rollout.tensor_model_parallel_size=3").wait(status=1)
    assert "tensor_model_parallel_size=1" in run.output and "Versions: Python" in run.output
    run.assert_nothing_is_left()
