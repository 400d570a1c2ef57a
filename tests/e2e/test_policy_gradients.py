"""The presets that learn through advantages, and the old-log-prob pass that they can do without."""

import os
import signal
import subprocess
import sys
import time
import zlib
from statistics import mean

import pytest
import torch

from tests.support.run_events import assert_the_fake_host_does_the_same
from tests.support.runs import ACTOR, ENDLESS, REWARD, ROLLOUT, SUPPORT, TEACHER, added_teacher
from tests.support.teacher_server import serve_model
from tests.support.tiny_models import save_prompts

pytestmark = pytest.mark.e2e

WEIGHTS = "algorithm.rollout_correction.rollout_is=token"
WITH_PASS = "algorithm.force_on_policy_ratio=false"
STEPS = 12
LEARN = (f"{ROLLOUT}.n=4", f"{ACTOR}.optim.lr=3e-3", f"trainer.total_training_steps={STEPS}")


def change(curve):
    return mean(curve[-3:]) - mean(curve[:3])


def assert_same_gradient(skipped, forced_on):
    assert ("infer", "student") not in skipped.events and ("infer", "student") in forced_on.events
    difference = (skipped.first_gradient - forced_on.first_gradient).norm() / forced_on.first_gradient.norm()
    assert difference < 1e-5


@pytest.fixture(scope="module")
def sampled_token_run(train, tiny):
    overrides = ("algorithm=opd_pg", f"{TEACHER}.model_path={tiny.steady_teacher}", WEIGHTS, f"{ROLLOUT}.top_k=60")
    # bf16 makes the sampler differ from the trainer. One answer at a time, its first step repeats whatever the timing.
    overrides += (f"{ROLLOUT}.dtype=bfloat16", f"{ROLLOUT}.max_num_seqs=1")
    overrides += ("algorithm.teacher_advantage.discount=0.3", "algorithm.seq_logprob_error_threshold=5", *LEARN)
    # Later steps vary with rounding, so the fall has to outgrow their noise.
    overrides += ("trainer.total_training_steps=20",)
    return overrides, train(*overrides)


@pytest.mark.slow
def test_opd_pg_with_importance_weights_nears_the_teacher(sampled_token_run):
    _, run = sampled_token_run
    assert change(run.curve("actor/distillation/topk_reverse_kl")) < -0.1
    assert run.curve("actor/distillation/loss") == run.curve("actor/distillation/sampled_reverse_kl")
    assert run.curve("rollout_corr/rollout_is_std")[0] > 0.01


@pytest.mark.slow
def test_neither_the_old_pass_nor_the_patches_change_the_gradient_or_the_metrics(sampled_token_run, train, tmp_path):
    overrides, skipped = sampled_token_run
    patching = [sys.executable, SUPPORT.parents[1] / "scripts" / "check_patches.py", "--apply-all", tmp_path]
    subprocess.run(patching, check=True)
    forced_on = train(*overrides, WITH_PASS, "trainer.total_training_steps=1", env={"PYTHONPATH": str(tmp_path)})
    assert f"{tmp_path}/verl/" in forced_on.log
    assert_same_gradient(skipped, forced_on)
    for metric in (
        "actor/entropy",
        "training/rollout_probs_diff_mean",
        "rollout_corr/kl",
        "rollout_corr/rollout_is_mean",
    ):
        assert skipped.curve(metric)[0] == pytest.approx(forced_on.curve(metric)[0], rel=1e-4, abs=1e-6)


@pytest.mark.slow
def test_opd_grpo_gains_reward_and_nears_the_teacher(train, tiny):
    schedule = ("algorithm.teacher_advantage.coef=0.5", "algorithm.teacher_advantage.final_coef=0.28")
    teacher = f"{TEACHER}.model_path={tiny.steady_teacher}"
    run = train("algorithm=opd_grpo", teacher, *REWARD, *LEARN, *schedule, f"{ACTOR}.use_kl_loss=true")
    assert change(run.curve("critic/score/mean")) > 0.03
    assert change(run.curve("actor/distillation/sampled_reverse_kl")) < -0.1
    assert run.curve("actor/distillation/teacher_coef") == pytest.approx(torch.linspace(0.5, 0.28, STEPS).tolist())
    # The reference has a slot of its own beside the teacher, and starts as the student.
    assert [name for event, name in run.events if event == "build"] == ["student", "student", "steady_teacher"]
    assert run.curve("actor/kl_loss")[0] == pytest.approx(0, abs=1e-7) and run.curve("actor/kl_loss")[-1] > 0.01


@pytest.fixture(scope="module")
def dr_grpo_run(start):
    """Ctrl-C ends it, and a second one comes during the save. Only a cold start has a user's process group."""
    overrides = ("algorithm=dr_grpo", *REWARD, *LEARN, *ENDLESS, f"{ACTOR}.ppo_mini_batch_size=4")
    run = start(*overrides, cold=True, env={"SPY_PAUSE_IN_SAVE": "1"}).after_step(STEPS)
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait_until((run.folder / "paused").exists)
    time.sleep(0.5)
    os.killpg(run.process.pid, signal.SIGINT)
    return run.wait(expect_success=False, timeout=120)


@pytest.mark.slow
def test_dr_grpo_gains_reward_with_several_updates_per_batch(dr_grpo_run):
    run = dr_grpo_run
    assert change(run.curve("critic/score/mean")[:STEPS]) > 0.1
    assert run.curve("training/gradient_steps")[-1] == 2 * len(run.steps) == run.events.count(("update", "student"))
    assert not any(name == "teacher" for _, name in run.events)
    assert max(run.curve("training/rollout_probs_diff_max")) < 1e-4  # the rollouts follow the weights


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_run_at_once(dr_grpo_run):
    assert dr_grpo_run.process.returncode == 130 and "is saved" not in dr_grpo_run.log
    dr_grpo_run.assert_no_process_is_left()


def test_separate_async_learns_from_stale_rollouts_and_a_server_that_often_fails_once(train, tiny, tmp_path):
    def misbehave(ids, attempt):
        return "503" if not attempt and zlib.crc32(bytes(ids)) % 8 == 0 else None

    data = save_prompts(tmp_path / "routed.parquet", tiny.prompts, data_source=["near"] * 7 + ["far"])
    with serve_model(tiny.steady_teacher, misbehave=misbehave) as server:
        run = train(
            *("algorithm=opd", "trainer.v1.trainer_mode=separate_async", *LEARN),
            *(f"{TEACHER}.model_path={tiny.steady_teacher}", f"{TEACHER}.key=near"),
            *added_teacher("far", model_path=tiny.steady_teacher, url=server.url),
            *(f"data.train_files={data}", f"data.val_files={data}"),
            *("trainer.val_before_train=true", "trainer.test_freq=6"),
        )
    assert change(run.curve("actor/distillation/topk_reverse_kl")) < -0.1
    assert max(run.curve("training/off_policy/trajectory_staleness_worst/max")) >= 1
    assert max(run.curve("rollout_corr/rollout_is_std")) > 0.05
    assert max(run.curve("teacher/far/token_share")) > 0 and sum(run.curve("training/teacher_failures")) == 0
    kl = run.curve("val-aux/teacher_kl")
    assert len(kl) == 3 and kl[-1] < kl[0]
    assert_the_fake_host_does_the_same(run, tmp_path / "fake")
