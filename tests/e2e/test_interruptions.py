"""Runs that end early: by Ctrl-C, by a crash, by a kill during a save, or by a refusal."""

import os
import signal

import psutil
import pytest

from tests.support.runs import ACTOR, GREEDY, LOSS, TEACHER
from tests.support.tiny_models import make_prompts, save_prompts
from verl_opd.runs.folder import RunFolder

pytestmark = pytest.mark.e2e
LONG = ("algorithm=opd", "trainer.total_training_steps=1000", "trainer.total_epochs=1000", "trainer.save_freq=-1")


def assert_no_process_is_left(run):
    _, alive = psutil.wait_procs(run.processes(), timeout=15)
    assert [process.cmdline() for process in alive if process in run.processes()] == []


def test_ctrl_c_ends_every_process(start):
    run = start(*LONG, cold=True)
    run.wait_until(lambda: run.steps)
    assert len(run.processes()) > 8
    os.killpg(run.process.pid, signal.SIGINT)  # as a terminal does
    run.wait(expect_success=False, timeout=120)
    assert run.process.returncode == 130
    assert_no_process_is_left(run)


@pytest.mark.slow
def test_a_crash_of_one_rank_ends_every_process(start):
    run = start(*LONG, "trainer.n_gpus_per_node=2", cold=True)
    run.wait_until(lambda: run.steps)
    [process for process in run.processes() if "WorkerDict" in process.cmdline()[0]][-1].kill()
    run.wait(expect_success=False, timeout=120)
    assert_no_process_is_left(run)


@pytest.mark.slow
@pytest.mark.parametrize("actor", ["AgentWorker", "TransformersServer"])
def test_a_crash_on_the_rollout_side_is_no_hang(start, actor):
    run = start(*LONG, "trainer.v1.trainer_mode=colocate_async")
    run.wait_until(lambda: run.steps)
    next(process for process in run.processes() if actor in process.cmdline()[0]).kill()
    run.wait(expect_success=False, timeout=120)
    assert "died" in run.log
    assert_no_process_is_left(run)


@pytest.mark.slow
def test_a_run_killed_during_a_save_resumes_as_if_nothing_had_happened(start, train, tmp_path):
    data = save_prompts(tmp_path / "hinted.parquet", make_prompts(24), hint=make_prompts(24, seed=1))
    # The moving average is state too.
    teacher = [
        f"{TEACHER}.{setting}" for setting in ("placement=self", "model_path=null", "ema=0.3", "prompt_key=hint")
    ]
    overrides = ("algorithm=opd", *teacher, f"data.train_files={data}", "data.shuffle=true", f"{ACTOR}.optim.lr=3e-3")
    overrides += ("trainer.total_training_steps=5", "trainer.save_freq=2", GREEDY)
    whole = train(*overrides)

    killed = start(*overrides, env={"SPY_PAUSE_IN_SAVE": "2"})
    killed.wait_until((killed.folder / "paused").exists)
    killed.kill()
    killed.wait(expect_success=False)
    assert (killed.folder / "global_step_4").exists()
    (killed.folder / "latest_checkpointed_iteration.txt").write_text("")  # the worst moment for the kill

    resumed = train(*overrides, folder=killed.folder)
    assert [launch.step for launch in RunFolder(resumed.folder).launches()] == [0, 2]
    for metric in ("actor/distillation/loss", "actor/grad_norm", "training/tokens", "training/gradient_steps"):
        assert resumed.curve(metric) == pytest.approx(whole.curve(metric), rel=1e-5)


def test_refusals_come_together_and_before_ray(start):
    run = start("algorithm=opd", f"{LOSS}.loss_mode=reverse_k", f"{LOSS}.topk=0", "data.train_batch_size=9", cold=True)
    run.wait(expect_success=False)
    assert "refuses this run (3 problems)" in run.log and f"Did you mean {LOSS}.loss_mode=reverse_kl?" in run.log
    assert "Traceback" not in run.log and "ray init" not in run.log
    assert run.processes() == []
