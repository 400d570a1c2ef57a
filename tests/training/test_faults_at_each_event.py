"""A failure, a hang, a signal or a kill at every event of a run, and then the same command again."""

import re

import pytest

from tests.support import reactions
from tests.support.fake_host import Killed, weights_in
from tests.support.reactions import GIVEN, MODES, at_number
from verl_opd.errors import UserError

FIRST_GIVEN = (f"{GIVEN}.share=1", f"{GIVEN}.steps=2")  # the third step is sampled
RUNS = {mode: MODES[mode] for mode in ("sync", "colocate_async")}
RUNS |= {f"{mode}, given": (*MODES[mode], *FIRST_GIVEN) for mode in ("sync", "separate_async")}
KEYS = {"total_training_steps": 3, "save_freq": 2, "test_freq": 2, "val_before_train": True}
FAULTS = ["crash", "refuse", "kill", "send_signal", "hang_a_server", "hang_a_rank"]


def learnt(host):
    return [prompt for batch in host.weights for prompt, _ in batch]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", RUNS)
def test_it_stops_says_what_is_saved_and_resumes(launch, name, fault):
    whole = launch(*RUNS[name], **KEYS)
    assert whole.error is None and learnt(whole) == list(range(24))
    for number, event in enumerate(whole.events):
        stopped = launch(*RUNS[name], react=at_number(number, getattr(reactions, fault)), **KEYS)
        where = f"{event} in step {stopped.step}, event {number}: {stopped.said}"
        if fault == "hang_a_server" and "wait" not in whole.events[number:]:
            assert stopped.error is None, where
            continue
        assert stopped.error is not None, where
        check_what_it_says(stopped, fault, whole, where)
        resumed = launch(*RUNS[name], after=stopped, **KEYS)
        assert resumed.error is None, where
        assert resumed.resumed_from == saved_step(stopped) or fault in ("kill", "hang_a_rank"), where
        check_the_end(stopped, resumed, whole, where)


def saved_step(host):
    return int(found[1]) if (found := re.search(r"Step (\d+) is saved in", host.said)) else 0


def extra_updates(host):
    return int(found[1]) if (found := re.search(r"with the (\d+) update", host.said)) else 0


def check_what_it_says(stopped, fault, whole, where):
    step = saved_step(stopped)
    if fault == "kill":
        assert isinstance(stopped.error, Killed), where
    elif fault == "hang_a_rank":
        assert not stopped.steps_done or step or "could not be saved: A rank does not answer" in stopped.said, where
    else:
        assert step == stopped.steps_done, where
        assert isinstance(stopped.error, RuntimeError if fault == "crash" else UserError), where
    if step:
        updates = step * whole.loop_spec.batches_per_step + extra_updates(stopped)
        assert weights_in(stopped.spec.run_folder / f"global_step_{step}") == whole.weights[:updates], where


def check_the_end(stopped, resumed, whole, where):
    for step in range(1, whole.last_step + 1):
        record = resumed.steps[step]
        assert "actor/loss" in record.metrics and record.position_kl.kl == [step], where
        assert record.samples_by_prompt("train").keys() == {f"of step {step}"}, where
    assert resumed.curve("training/gradient_steps")[-1] == len(resumed.weights), where
    assert max(resumed.staleness, default=0) <= max(whole.staleness), where
    if whole.loop_spec.is_async:
        # A batch that has left the queue is not in it when its step fails. Its prompts are passed over.
        assert learnt(resumed) == sorted(set(learnt(resumed))), where
        was_in_mid_step = stopped.has_taken_a_batch and resumed.resumed_from == stopped.steps_done
    else:
        was_in_mid_step = extra_updates(stopped)
    if not was_in_mid_step:
        assert resumed.weights == whole.weights, where
        for metric in ("actor/loss", "training/tokens", "training/gradient_steps"):
            assert resumed.curve(metric) == whole.curve(metric), where
