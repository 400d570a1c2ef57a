"""Runs that end early, by a signal, a kill, a crash or a refusal, and what the same command then does."""

import os
import random
import re
import signal
import time
from collections import Counter

import psutil
import pytest
import torch

from tests.support.runs import ACTOR, GREEDY, LOSS, SUPPORT, TEACHER
from tests.support.tiny_models import make_prompts, prompt_ids, save_prompts
from verl_opd.runs.folder import RunFolder

pytestmark = pytest.mark.e2e
LONG = ("algorithm=opd", "trainer.total_training_steps=1000", "trainer.total_epochs=1000", "trainer.save_freq=-1")
HELD_UP = (f"reward.custom_reward_function.path={SUPPORT}/run_extras.py", "reward.custom_reward_function.name=held_up")
MEGATRON = ("model_engine=megatron", "trainer.n_gpus_per_node=2", f"{ACTOR}.megatron.tensor_model_parallel_size=2")
LONG_WARM_UP = (f"{ACTOR}.optim.lr_warmup_steps=50", f"{ACTOR}.optim.lr_decay_steps=1000")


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


@pytest.mark.parametrize("cold", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["warm", "cold"])
def test_ctrl_c_and_a_kill_during_a_save_leave_the_run_as_if_unbroken(start, train, tmp_path, cold):
    """Only after a cold start does the launch have the process group that a user's has."""
    overrides = (*with_state_everywhere(tmp_path, 12), "trainer.save_freq=5", "trainer.max_actor_ckpt_to_keep=1")
    whole = train(*overrides)

    interrupted = start(*overrides, cold=cold)
    hold_up_a_rollout(interrupted, after_steps=1)
    assert len(interrupted.processes()) > 8
    os.killpg(interrupted.process.pid, signal.SIGINT)  # as a terminal does
    interrupted.wait(expect_success=False, timeout=120)
    assert interrupted.process.returncode == 130 and "Traceback" not in interrupted.log
    step = saved_step(interrupted)
    assert step == len(interrupted.updates)
    interrupted.assert_no_process_is_left()
    let_go(interrupted)

    killed = start(*overrides, folder=interrupted.folder, env={"SPY_PAUSE_IN_SAVE": "1"})
    killed.wait_until((killed.folder / "paused").exists)
    second = start(*overrides, folder=killed.folder).wait(expect_success=False)
    assert "Another run is using" in second.log and "ray init" not in second.log
    killed.kill()
    killed.wait(expect_success=False)
    (killed.folder / "latest_checkpointed_iteration.txt").write_text("")  # the worst moment for the kill

    resumed = train(*overrides, folder=killed.folder)
    unchanged = "" if cold else "; no setting has changed"
    assert f"resumes    from step {step}, in {resumed.folder}/global_step_{step}{unchanged}\n" in resumed.log
    changed = re.findall(r"\n  changed +([\w.]+)", resumed.log)
    assert changed == ["ray_kwargs.ray_init.runtime_env.py_executable"] * cold
    assert [launch.step for launch in RunFolder(resumed.folder).launches()] == [0, step, step]
    assert [path.parent.name for path in resumed.folder.glob("global_step_*/actor")] == ["global_step_12"]
    assert_as_unbroken(resumed, whole, 12)


@pytest.mark.slow
def test_a_kill_between_a_save_and_its_log_loses_no_step(start, train, tmp_path):
    overrides = (*with_state_everywhere(tmp_path, 3), "trainer.save_freq=2")
    killed = start(*overrides, env={"SPY_PAUSE_AFTER_SAVE": "1"})
    killed.wait_until((killed.folder / "paused").exists)
    killed.kill()
    assert list(killed.wait(expect_success=False).steps) == [1]
    resumed = train(*overrides, folder=killed.folder)
    assert [update.number for update in resumed.updates] == [1, 2, 3] and resumed.steps[2].samples
    assert_as_unbroken(resumed, train(*overrides), 3)


@pytest.mark.slow
def test_twenty_kills_at_random_moments(start, train, tmp_path):
    rng, folder, steps = random.Random(15), tmp_path / "run", 100
    overrides = (*with_state_everywhere(tmp_path, steps), "trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1")
    whole = train(*overrides)
    moments = ["start-up"] * 2 + ["save"] * 6 + ["training"] * 12
    kills = list(zip(moments, [signal.SIGKILL, signal.SIGTERM] * 10, strict=True))
    rng.shuffle(kills)
    least_start = 0
    for moment, number in kills:
        run = start(*overrides, folder=folder, env={"SPY_PAUSE_IN_SAVE": "2"} if moment == "save" else None)
        made = len(run.updates)
        if moment == "start-up":
            run.wait_until(lambda run=run: "ray init" in run.log)
            time.sleep(rng.uniform(0, 10))
        elif moment == "save":
            run.wait_until((folder / "paused").exists)
        else:
            run.wait_until(lambda run=run, made=made: len(run.updates) > made)
            time.sleep(rng.uniform(0, 2))
        run.kill() if number == signal.SIGKILL else run.process.send_signal(number)
        if number == signal.SIGTERM and moment == "save":
            run.wait_until(lambda run=run: "SIGTERM: saving" in run.log)
        (folder / "paused").unlink(missing_ok=True)
        run.wait(expect_success=False, timeout=120)
        run.assert_no_process_is_left()
        numbers = [update.number for update in run.updates[made:]]
        print(moment, number.name, "after the updates", numbers)
        assert min(numbers, default=steps) > least_start, "a step that SIGTERM had saved was repeated"
        if number == signal.SIGTERM:
            assert run.process.returncode == 143 or moment == "start-up"  # while Ray starts, the handler is its own
            least_start = max(numbers, default=least_start)
    made = len(run.updates)
    resumed = train(*overrides, folder=folder)
    assert resumed.updates[made].number > least_start
    assert_as_unbroken(resumed, whole, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "simulate", "number"),
    [
        pytest.param(["trainer.v1.trainer_mode=colocate_async"], None, signal.SIGTERM, id="colocate_async"),
        pytest.param(["trainer.v1.trainer_mode=separate_async"], None, signal.SIGTERM, id="separate_async"),
        pytest.param([*MEGATRON, *LONG_WARM_UP], [], signal.SIGTERM, id="megatron"),
        pytest.param([], ["--nodes", "2"], signal.SIGTERM, id="two_nodes"),
        pytest.param(["actor_rollout_ref.model.lora_rank=4"], ["--bf16"], signal.SIGUSR1, id="lora_in_bf16"),
    ],
)
def test_a_signal_saves_without_waiting_for_the_rollout(start, train, tmp_path, overrides, simulate, number):
    data = save_prompts(tmp_path / "many.parquet", make_prompts(400))
    overrides = (*LONG, *HELD_UP, f"data.train_files={data}", *overrides)
    run = start(*overrides, simulate=simulate, cold="--nodes" not in (simulate or []))
    hold_up_a_rollout(run, after_steps=2)
    time.sleep(3)  # the async modes first train on the rollouts that are ready
    processes, sent = psutil.Process(run.process.pid).children(recursive=True), time.monotonic()
    assert len(processes) > 8
    # The cluster of two nodes stands for one that the job did not start.
    run.process.send_signal(number) if "--nodes" in (simulate or []) else os.killpg(run.process.pid, number)
    run.wait(expect_success=False, timeout=120)
    print(f"from the signal to the exit: {time.monotonic() - sent:.1f} s")
    assert run.process.returncode == 128 + number and f"It received {number.name}" in run.log
    step = saved_step(run)
    assert step == len(run.updates)
    run.assert_no_process_is_left(processes)
    let_go(run)

    more = (f"trainer.total_training_steps={step + 4}", f"{ACTOR}.optim.lr=2e-4", "trainer.save_freq=100")
    resumed = train(*overrides, *more, folder=run.folder, simulate=simulate)
    assert len(re.findall(r"\n  changed +(?!ray_kwargs)\w", resumed.log)) == len(more)
    assert [update.number for update in resumed.updates] == list(range(1, step + 5))
    warmed = step / 50 if MEGATRON[0] in overrides else 1
    assert resumed.updates[step].lr == pytest.approx(2e-4 * warmed)
    # The async modes sample one batch ahead, and no further for having been stopped.
    drawn = 8 * (step + 4 + any("async" in each for each in overrides))
    position = torch.load(resumed.folder / f"global_step_{step + 4}" / "data.pt")
    assert position["_sampler_iter_state"]["samples_yielded"] == drawn
    learnt = Counter(tuple(prompt) for update in resumed.updates for prompt in update.prompts)
    assert learnt <= Counter(tuple(prompt_ids(text)) for text in make_prompts(drawn))


@pytest.mark.slow
def test_a_second_ctrl_c_ends_the_run_at_once(start):
    run = start(*LONG, cold=True, env={"SPY_PAUSE_IN_SAVE": "1"})
    run.wait_until(lambda: run.steps)
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait_until((run.folder / "paused").exists)
    time.sleep(0.5)
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait(expect_success=False, timeout=120)
    assert run.process.returncode == 130 and "is saved" not in run.log
    run.assert_no_process_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_a_signal_in_validation_keeps_the_step_and_its_record(start, train, tiny, mode):
    overrides = (*LONG, *HELD_UP, f"data.val_files={tiny.data}", "trainer.test_freq=1", "trainer.save_freq=1")
    overrides += (f"trainer.v1.trainer_mode={mode}",)
    run = start(*overrides, env={"SPY_PAUSE_IN_SAVE": "2"})
    run.wait_until((run.folder / "paused").exists)
    (run.folder / "hold").touch()
    (run.folder / "paused").unlink()
    run.wait_until((run.folder / "held").exists)
    time.sleep(2)
    run.process.terminate()
    assert saved_step(run.wait(expect_success=False, timeout=120)) == 2
    assert len(run.curve("actor/loss")) == 2 and len(run.curve("val-aux/teacher_kl")) == 1
    let_go(run)
    resumed = train(*overrides, "trainer.total_training_steps=3", "trainer.val_before_train=true", folder=run.folder)
    assert len(resumed.curve("actor/loss")) == len(resumed.curve("val-aux/teacher_kl")) == 3


@pytest.mark.slow
def test_a_killed_launch_takes_ray_with_it(start):
    run = start(*LONG, cold=True)
    run.wait_until(lambda: run.steps)
    run.process.kill()
    run.wait(expect_success=False).assert_no_process_is_left(timeout=120)  # two of Ray's agents take a minute


@pytest.mark.slow
def test_a_crash_of_one_rank_ends_every_process(start):
    run = start(*LONG, "trainer.n_gpus_per_node=2", cold=True)
    run.wait_until(lambda: run.steps)
    [process for process in run.processes() if "WorkerDict" in process.cmdline()[0]][-1].kill()
    run.wait(expect_success=False, timeout=120)
    assert not list(run.folder.glob("global_step_*"))
    run.assert_no_process_is_left()


@pytest.mark.slow
@pytest.mark.parametrize("actor", ["AgentWorker", "TransformersServer"])
def test_a_crash_on_the_rollout_side_is_no_hang_and_loses_no_step(start, actor):
    run = start(*LONG, "trainer.v1.trainer_mode=colocate_async")
    run.wait_until(lambda: run.steps)
    next(process for process in run.processes() if actor in process.cmdline()[0]).kill()
    run.wait(expect_success=False, timeout=120)
    assert "died" in run.log and run.weights(len(run.updates)).isfinite().all()
    run.assert_no_process_is_left()


def test_refusals_come_together_and_before_ray(start):
    run = start("algorithm=opd", f"{LOSS}.loss_mode=reverse_k", f"{LOSS}.topk=0", "data.train_batch_size=9", cold=True)
    run.wait(expect_success=False)
    assert "refuses this run (3 problems)" in run.log and f"Did you mean {LOSS}.loss_mode=reverse_kl?" in run.log
    assert "Traceback" not in run.log and "ray init" not in run.log
    assert run.processes() == []
