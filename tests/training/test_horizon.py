"""The limit that each step's rollouts were sent with, on the fake host."""

import pytest

from verl_opd.objectives.horizons import HORIZON, REPEATED, TRUNCATED

KEYS, SIX = "distillation.horizon", "trainer.total_training_steps=6"
LINE, ADAPTIVE = (f"{KEYS}.start=2", f"{KEYS}.steps=5", SIX), (f"{KEYS}.start=4", f"{KEYS}.fn=adaptive", SIX)
SEPARATE = ("trainer.v1.trainer_mode=separate_async", "actor_rollout_ref.rollout.nnodes=1")
SEPARATE += ("actor_rollout_ref.rollout.n_gpus_per_node=1",)
MODES = {"sync": (), "colocate_async": ("trainer.v1.trainer_mode=colocate_async",), "separate_async": SEPARATE}


def limits(*hosts):
    """Each step's prompts must all have had the same."""
    by_step = {step: found for host in hosts for step, found in host.horizons.items()}
    return [tokens for (tokens,) in by_step.values()]


def playing(stop_at=None, loops_at=()):
    def react(host, event):
        host.answer_metrics = lambda step: {TRUNCATED: 1.0, REPEATED: float(step in loops_at)}
        if stop_at == (host.step, event):
            host.signal = "SIGTERM"

    return react


@pytest.mark.parametrize("mode", MODES)
def test_a_line_gives_each_step_its_own_length_before_and_after_a_resume(launch, mode):
    whole, stopped = launch(*LINE, *MODES[mode]), launch(*LINE, *MODES[mode], react=playing((3, "update")))
    resumed = launch(*LINE, *MODES[mode], after=stopped)
    assert resumed.resumed_from == 3
    assert limits(whole) == limits(stopped, resumed) == resumed.curve(HORIZON) == [2, 4, 6, 8, 10, 10]


@pytest.mark.parametrize("stop_at", [None, (2, "update"), (3, "update"), (4, "dispatch")])
def test_a_function_goes_on_from_its_last_choice_and_never_beyond_the_end(launch, stop_at):
    hosts = [launch(*ADAPTIVE, f"{KEYS}.end=8", react=playing(stop_at, loops_at=[3]))]
    if stop_at:
        hosts.append(launch(*ADAPTIVE, f"{KEYS}.end=8", react=playing(loops_at=[3]), after=hosts[0]))
        assert hosts[1].resumed_from
    assert limits(*hosts) == hosts[-1].curve(HORIZON) == [4, 5, 7, 5, 7, 8]


def test_prompts_that_are_sent_ahead_get_a_functions_latest_choice(launch):
    assert limits(launch(*ADAPTIVE, *MODES["colocate_async"], react=playing())) == [4, 4, 5, 7, 9, 10]


def test_a_step_without_rollouts_leaves_it_where_it_is(launch):
    assert limits(launch(*ADAPTIVE)) == [4] * 6


def test_a_function_that_fails_is_named_and_the_step_is_saved_with_its_record(launch, tmp_path):
    (tmp_path / "mine.py").write_text("def f(step, horizon, metrics): return horizon + 1 if step < 4 else metrics['x']")
    host = launch(f"{KEYS}.start=4", f"{KEYS}.fn={tmp_path}/mine.py:f", react=playing())
    assert "mine.py:f fails for step 4 (KeyError: 'x')" in host.said and "Step 3 is saved" in host.said
    assert host.kept[-1] == 3 and limits(host) == [4, 5, 6]
