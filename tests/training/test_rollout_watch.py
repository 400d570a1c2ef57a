"""How failed samples are counted, and when they stop a run."""

from collections import Counter
from types import SimpleNamespace

import pytest

from verl_opd.errors import UserError
from verl_opd.training.reports import REWARD_FAILURES, ROLLOUT_FAILURES, TEACHER_FAILURES, AgentReport
from verl_opd.training.rollout_watch import VALIDATION_FAILURES, RolloutWatch

SPEC = SimpleNamespace(
    max_failed_share=0.1,
    max_outage_seconds=600,
    environment=None,
    has_prompt_fn=False,
    batching=SimpleNamespace(training_samples=2),
)


def agents_with(*failures, in_validation=False):
    report = AgentReport(len(failures), Counter(failures), "The judge returned nan.")
    return SimpleNamespace(take_agent_reports=lambda asked: [report if asked == in_validation else AgentReport()])


def test_every_kind_of_failure_counts_towards_one_share_of_the_whole_step():
    watch = RolloutWatch(SPEC, 10, print, print)
    with pytest.raises(UserError) as stop, watch.step(20, {}):
        for kind in (REWARD_FAILURES, TEACHER_FAILURES, ROLLOUT_FAILURES):
            watch.look(agents_with(kind))
    kinds = "1 got no scores from the teacher and 1 got no reward and 1 failed in rollout"
    assert str(stop.value).startswith(f"Of 20 samples, {kinds}") and "The judge returned nan." in str(stop.value)


def test_steps_and_validations_count_apart_and_each_warns_once():
    warnings = []
    watch = RolloutWatch(SPEC, 10, print, warnings.append)
    for _ in range(2):
        metrics = {}
        with watch.step(20, metrics):
            watch.look(agents_with(REWARD_FAILURES, REWARD_FAILURES))
        with watch.validation(10, metrics):
            watch.look(agents_with(REWARD_FAILURES, in_validation=True))
            watch.look(agents_with(ROLLOUT_FAILURES))
        assert [metrics[name] for name in (REWARD_FAILURES, ROLLOUT_FAILURES, VALIDATION_FAILURES)] == [2, 0, 1]
    assert [text.partition(".")[0] for text in warnings] == [
        "Of 20 samples, 2 got no reward",
        "Of 10 validation samples, 1 got no reward",
    ]
