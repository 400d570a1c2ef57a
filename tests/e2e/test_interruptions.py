"""Runs that end early, by a signal, a kill, a crash or a refusal, and what the same command then does."""

import os
import re
import signal
import time
from collections import Counter

import psutil
import pytest
import torch

from tests.support.runs import ACTOR, ENDLESS, GREEDY, LOSS, SUPPORT, TEACHER
from tests.support.tiny_models import make_prompts, prompt_ids, save_prompts
from verl_opd.runs.folder import RunFolder

pytestmark = pytest.mark.e2e
HELD_UP = (f"reward.custom_reward_function.path={SUPPORT}/run_extras.py", "reward.custom_reward_function.name=held_up")


def with_state_everywhere(folder, steps):
    """A shuffled epoch has three steps. The schedule and the moving average are state too."""
    data = save_prompts(folder / "hinted.parquet", make_prompts(28), hint=make_prompts(28, seed=1))
    teacher = (f"{TEACHER}.{key}" for key in ("placement=self", "model_path=null", "ema=0.3", "prompt_key=hint"))
    schedule = (f"{ACTOR}.optim.lr=1e-3", f"{ACTOR}.optim.lr_scheduler_type=cosine")
    length = (f"trainer.total_training_steps={steps}", "trainer.total_epochs=100")
    return (
        "algorithm=opd",
        *teacher,
        *schedule,
        *length,
        f"data.train_files={data}",
        "data.shuffle=true",
        GREEDY,
        *HELD_UP,
    )


def hold_up_a_rollout(run, after_steps):
    run.wait_until(lambda: len(run.steps) >= after_steps)
    (run.folder / "hold").touch()
    run.wait_until((run.folder / "held").exists)


def let_go(run):
    for name in ("hold", "held", "paused"):
        (run.folder / name).unlink(missing_ok=True)


def saved_step(run):
    return int(re.search(r"Step (\d+) is saved in", run.log)[1])


def assert_as_unbroken(resumed, whole, steps):
    difference = (resumed.weights(steps) - whole.weights(steps)).abs().max()
    print("largest difference of a weight:", float(difference))
    assert difference < 1e-5
    # An update that a kill undid is made again, and the later one counts.
    assert list({update.number: update for update in resumed.updates}.values()) == whole.updates
    assert list(resumed.steps) == list(range(1, steps + 1))
    for metric in ("actor/distillation/loss", "training/tokens", "training/gradient_steps"):
        assert resumed.curve(metric) == pytest.approx(whole.curve(metric), rel=1e-3), metric


@pytest.mark.slow
def test_ctrl_c_and_a_kill_during_a_save_leave_the_run_as_if_unbroken(start, train, tmp_path):
    """Only after a cold start does the launch have the process group that a user's has."""
    overrides = (*with_state_everywhere(tmp_path, 12), "trainer.save_freq=5", "trainer.max_actor_ckpt_to_keep=1")
    whole = train(*overrides)

    interrupted = start(*overrides, cold=True)
    hold_up_a_rollout(interrupted, after_steps=1)
    assert len(interrupted.processes()) > 8
    os.killpg(interrupted.process.pid, signal.SIGINT)  # as a terminal does
    interrupted.wait(expect_success=False, timeout=120)
    assert interrupted.process.returncode == 130 and "Traceback" not in interrupted.log
    step = saved_step(interrupted)
    assert step == len(interrupted.updates)
    interrupted.assert_no_process_is_left()
    let_go(interrupted)

    killed = start(*overrides, folder=interrupted.folder, cold=True, env={"SPY_PAUSE_IN_SAVE": "1"})
    killed.wait_until((killed.folder / "paused").exists)
    second = start(*overrides, folder=killed.folder).wait(expect_success=False)
    assert "Another run is using" in second.log and "ray init" not in second.log
    killed.process.kill()  # it alone, and Ray must follow
    killed.wait(expect_success=False)
    assert not psutil.wait_procs(killed.actors("WorkerDict") + killed.actors("TaskRunner"), timeout=60)[1]
    (killed.folder / "latest_checkpointed_iteration.txt").write_text("")  # the worst moment for the kill

    resumed = train(*overrides, folder=killed.folder)
    assert f"resumes    from step {step}, in {resumed.folder}/global_step_{step}\n" in resumed.log
    changed = re.findall(r"\n  changed +([\w.]+)", resumed.log)
    assert changed == ["ray_kwargs.ray_init.runtime_env.py_executable"]
    assert [launch.step for launch in RunFolder(resumed.folder).launches()] == [0, step, step]
    assert [path.parent.name for path in resumed.folder.glob("global_step_*/actor")] == ["global_step_12"]
    assert_as_unbroken(resumed, whole, 12)
    killed.assert_no_process_is_left(timeout=120)  # two of Ray's agents take a minute


def assert_saves_and_ends(run, number, send):
    """Gives the saved step."""
    processes, sent = psutil.Process(run.process.pid).children(recursive=True), time.monotonic()
    assert len(processes) > 8
    send(run.process.pid, number)
    run.wait(expect_success=False, timeout=120)
    print(f"from the signal to the exit: {time.monotonic() - sent:.1f} s")
    assert run.process.returncode == 128 + number and f"It received {number.name}" in run.log
    assert saved_step(run) == len(run.updates) and run.weights(saved_step(run)).isfinite().all()
    run.assert_no_process_is_left(processes)
    let_go(run)
    return saved_step(run)


def test_a_signal_saves_an_async_run_without_waiting_for_the_rollout_and_it_resumes(start, train, tmp_path):
    data = save_prompts(tmp_path / "many.parquet", make_prompts(400))
    overrides = ("algorithm=opd", "trainer.v1.trainer_mode=colocate_async", *ENDLESS, *HELD_UP)
    overrides += (f"data.train_files={data}",)
    run = start(*overrides, cold=True)
    hold_up_a_rollout(run, after_steps=2)
    time.sleep(3)  # it first trains on the rollouts that are ready
    step = assert_saves_and_ends(run, signal.SIGTERM, os.killpg)

    more = (f"trainer.total_training_steps={step + 4}", f"{ACTOR}.optim.lr=2e-4", "trainer.save_freq=100")
    resumed = train(*overrides, *more, folder=run.folder)
    assert len(re.findall(r"\n  changed +(?!ray_kwargs)\w", resumed.log)) == len(more)
    assert [update.number for update in resumed.updates] == list(range(1, step + 5))
    assert resumed.updates[step].lr == pytest.approx(2e-4)
    # It samples one batch ahead, and no further for having been stopped.
    drawn = 8 * (step + 5)
    position = torch.load(resumed.folder / f"global_step_{step + 4}" / "data.pt")
    assert position["_sampler_iter_state"]["samples_yielded"] == drawn
    learnt = Counter(tuple(prompt) for update in resumed.updates for prompt in update.prompts)
    assert learnt <= Counter(tuple(prompt_ids(text)) for text in make_prompts(drawn))


@pytest.mark.slow
def test_a_signal_saves_megatron_on_a_running_cluster_and_it_resumes_on_more_ranks(start, train):
    overrides = ("algorithm=opd", "model_engine=megatron", *ENDLESS, *HELD_UP, GREEDY, "trainer.save_freq=2")
    overrides += (f"{ACTOR}.optim.lr=1e-2", f"{ACTOR}.optim.lr_warmup_steps=20", f"{ACTOR}.optim.lr_decay_steps=1000")
    whole = start(*overrides, simulate=["--nodes", "1"])
    hold_up_a_rollout(whole, after_steps=4)
    assert_saves_and_ends(whole, signal.SIGUSR1, os.kill)  # the job did not start that cluster

    checkpoint = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole.folder}/global_step_2")
    resumed = train(*overrides, *checkpoint, "trainer.total_training_steps=4", "trainer.n_gpus_per_node=2", simulate=[])
    assert [(each.number, each.lr) for each in resumed.updates] == [
        (each.number, each.lr) for each in whole.updates[2:4]
    ]
    for metric in ("actor/distillation/loss", "actor/grad_norm"):
        assert resumed.curve(metric) == pytest.approx(whole.curve(metric)[2:4], rel=1e-4)


def test_refusals_come_together_and_before_ray(start):
    run = start("algorithm=opd", f"{LOSS}.loss_mode=reverse_k", f"{LOSS}.topk=0", "data.train_batch_size=9", cold=True)
    run.wait(expect_success=False)
    assert "refuses this run (3 problems)" in run.log and f"Did you mean {LOSS}.loss_mode=reverse_kl?" in run.log
    assert "Traceback" not in run.log and "ray init" not in run.log
    assert run.processes() == []
