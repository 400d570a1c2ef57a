"""Signals, steps that learn nothing, and the place in the data."""

import copy
import itertools
import signal
import time

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler

from verl_opd.runs.data_position import restore_position
from verl_opd.runs.learning import LearningWatch, Updates
from verl_opd.runs.signals import StopSignals

STEPS = {
    "+": Updates(applied=1),
    "~": Updates(applied=1, not_finite=3),
    "n": Updates(not_finite=1),
    "m": Updates(all_masked=2),
    "0": Updates(zero_gradient=1),
    "t": Updates(zero_gradient=1, tied=1),
    "s": Updates(not_finite=1, rescaled=1),
    "c": Updates(),  # only the critic trains
}


@pytest.mark.parametrize(
    ("steps", "limit", "now", "at_the_end"),
    [
        ("++nn", 3, None, None),
        ("+nnn", 3, "In 3 update(s) the gradient was NaN", "The last 3 step(s)"),
        ("+nmm", 3, "In 4 update(s) every token was masked", "In 1 update(s) the gradient"),
        ("nn+nn~nn", 3, None, None),
        ("nn", 3, None, "The last 2 step(s)"),
        ("ssssss+", 3, None, None),
        ("+000", 3, "In 3 update(s) the gradient was exactly 0: check that the tokens' weights", "The last 3"),
        ("0+00", 3, None, None),
        ("+" + "t" * 99, 3, None, None),
        ("+0t0t0", 3, "The last 5 step(s)", "The last 5 step(s)"),
        ("t" * 29, 3, None, None),
        ("t" * 30, 3, "In 30 update(s) the gradient was exactly 0, since the answers", "had equal rewards"),
        ("cccc", 3, None, None),
        ("nnnnn", None, None, None),
    ],
)
def test_when_a_run_has_stopped_learning(steps, limit, now, at_the_end):
    watch = LearningWatch(limit)
    for step in steps:
        watch.note_step(STEPS[step])
    for complaint, right in ((watch.complaint(), now), (watch.complaint(has_ended=True), at_the_end)):
        assert complaint is None if right is None else right in complaint


def test_tied_rewards_only_caution_a_resumed_run_that_has_learnt():
    watch, cautions = LearningWatch(3), []
    for _ in range(40):
        watch.note_step(STEPS["t"])
        cautions.append(watch.caution())
    assert [step for step, caution in enumerate(cautions, 1) if caution] == [3]
    assert watch.complaint(has_ended=True, has_ever_learnt=True) is None


def test_a_short_run_with_nothing_to_learn_says_so_at_its_end():
    watch = LearningWatch(3)
    watch.note_step(STEPS["t"])
    assert watch.caution() is None and "equals its teacher" in watch.caution(has_ended=True)


@pytest.fixture
def ctrl_c_works():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_the_first_signal_asks_and_only_a_later_ctrl_c_interrupts(ctrl_c_works, monkeypatch, number):
    asked, before = [], signal.getsignal(number)
    signals = StopSignals(lambda name: not asked.append(name))
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with signals.handled():
        for each in (number, signal.SIGINT):  # the second is a wrapper's echo
            signal.raise_signal(each)
        monkeypatch.setattr(time, "monotonic", lambda: 1.0)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert asked == [number.name] and signals.exit_status == 128 + number and signal.getsignal(number) == before


def test_a_signal_before_training_ends_the_launch_at_once():
    with pytest.raises(KeyboardInterrupt), StopSignals(lambda name: False).handled():
        signal.raise_signal(signal.SIGTERM)


def loader(workers, shuffle, rows=20, batch=3):
    data = list(range(rows))
    sampler = RandomSampler(data, generator=torch.Generator().manual_seed(1)) if shuffle else None
    return StatefulDataLoader(data, batch, sampler=sampler, num_workers=workers, drop_last=True)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 2), (2, 0), (1, 2)])
def test_a_resume_goes_on_in_the_data_with_any_number_of_workers(before, after, shuffle):
    first = loader(before, shuffle)
    batches = iter(first)
    list(itertools.islice(batches, 2))
    resumed = loader(after, shuffle)
    restore_position(resumed, copy.deepcopy(first.state_dict()))
    assert [batch.tolist() for batch in resumed] == [batch.tolist() for batch in batches]


def test_a_place_past_the_end_of_the_data_starts_it_again():
    first, shorter = loader(0, False), loader(0, False, rows=6)
    list(itertools.islice(first, 4))
    restore_position(shorter, first.state_dict())
    assert [batch.tolist() for batch in shorter] == [[0, 1, 2], [3, 4, 5]]
