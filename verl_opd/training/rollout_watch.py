"""Watches the agent workers while the trainer waits for rollouts, so that a failure is a named stop and no hang."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.services.outages import OutageWatch
from verl_opd.training.host import Agents, Metrics
from verl_opd.training.reports import (
    ENVIRONMENT_FAILURES,
    ENVIRONMENT_TIMEOUTS,
    REWARD_FAILURES,
    ROLLOUT_FAILURES,
    TEACHER_FAILURES,
    TEACHER_RETRIES,
    WITHOUT_TEACHER,
)

VALIDATION_FAILURES = "val-aux/failures"
_SECONDS_BETWEEN_LOOKS = 1.0
_FAILURES = {TEACHER_FAILURES: "got no scores from the teacher", REWARD_FAILURES: "got no reward"}
_FAILURES |= {ROLLOUT_FAILURES: "failed in rollout"}


@dataclass
class _Tally:
    """Of one step, or of one validation."""

    expected: int
    is_validation: bool = False
    episodes: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    last_failure: str = ""

    @property
    def total(self) -> int:
        """Async rollouts run ahead, so more episodes than one step's may have ended."""
        return max(self.expected, self.episodes)

    @property
    def failed(self) -> int:
        return sum(self.counts[name] for name in _FAILURES)

    def describe(self) -> str:
        kinds = " and ".join(f"{self.counts[name]} {what}" for name, what in _FAILURES.items() if self.counts[name])
        return f"Of {self.total} {'validation ' * self.is_validation}samples, {kinds}"


class RolloutWatch:
    def __init__(self, spec: RunSpec, prompts: int, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        """A step has `prompts` prompts."""
        self._max_failed_share, self._warn = spec.max_failed_share, warn
        self._outages = OutageWatch(spec.max_outage_seconds, say)
        self._always_logged = [*_FAILURES, TEACHER_RETRIES]
        if spec.environment:
            self._always_logged.append(ENVIRONMENT_FAILURES)
        if spec.has_prompt_fn:
            self._always_logged.append(WITHOUT_TEACHER)
        self._last_look = 0.0
        self._tally = _Tally(expected=prompts * spec.batching.training_samples)
        self._warned: set[tuple[bool, str]] = set()

    @contextmanager
    def step(self, expected_episodes: int, metrics: Metrics) -> Iterator[None]:
        self._tally.expected = expected_episodes
        yield
        metrics.update(dict.fromkeys(self._always_logged, 0) | self._tally.counts)
        self._warn_of_new_failures("training/*_failures")
        self._tally = _Tally(expected=expected_episodes)

    @contextmanager
    def validation(self, expected_episodes: int, metrics: Metrics) -> Iterator[None]:
        """Async rollouts for training go on meanwhile. Their reports wait for the next step."""
        of_step, self._tally = self._tally, _Tally(is_validation=True, expected=expected_episodes)
        try:
            yield
            metrics[VALIDATION_FAILURES] = self._tally.failed
            self._warn_of_new_failures(VALIDATION_FAILURES)
        finally:
            self._tally = of_step

    @property
    def activity(self) -> str:
        tally = self._tally
        what = "validating" if tally.is_validation else "sampling"
        return f"{what}, {min(tally.episodes, tally.expected):,} of {tally.expected:,} answers"

    def glance(self, agents: Agents) -> None:
        if time.monotonic() - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self.look(agents)

    def look(self, agents: Agents) -> None:
        self._last_look, tally = time.monotonic(), self._tally
        reports = agents.take_agent_reports(tally.is_validation)
        for report in reports:
            if report.fatal:
                raise UserError(report.fatal)
            tally.episodes += report.episodes
            tally.counts.update(report.counts)
            tally.last_failure = report.last_failure or tally.last_failure
        self._require_few_failures()
        if tally.counts[ENVIRONMENT_TIMEOUTS] + tally.counts[ROLLOUT_FAILURES] >= tally.total > 1:
            raise UserError(
                f"None of {tally.total} episodes came to its end: the environment's steps timed out. "
                "Check its server, or raise openenv.timeout."
            )
        self._outages.look(status for report in reports for status in report.services)

    def add_reward_failures(self, failures: Sequence[str]) -> None:
        self._tally.counts[REWARD_FAILURES] += len(failures)
        self._tally.last_failure = failures[-1]
        self._require_few_failures()

    def require_some(self, rows: Sized) -> None:
        """verl fails on an empty batch, which may be only a small part of a step or a validation."""
        if not len(rows):
            raise UserError(f"Every sample of a batch failed. The last failure: {self._tally.last_failure}")

    def _require_few_failures(self) -> None:
        tally, share = self._tally, self._max_failed_share
        if tally.failed > share * tally.total:
            raise UserError(
                f"{tally.describe()}, which is more than distillation.teacher_requests.max_failed_share={share}. "
                f"The last failure: {tally.last_failure}"
            )

    def _warn_of_new_failures(self, metric: str) -> None:
        """Once for each kind, since a long run may have a few at every step."""
        tally = self._tally
        if kinds := {(tally.is_validation, name) for name in _FAILURES if tally.counts[name]} - self._warned:
            self._warned |= kinds
            self._warn(f"{tally.describe()}. {metric} counts these and later ones. The last: {tally.last_failure}")
