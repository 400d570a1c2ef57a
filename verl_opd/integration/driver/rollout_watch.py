"""Watches the agent workers while the trainer waits for rollouts, so that a failure is a named stop and no hang."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.integration.rollout.reports import (
    ENVIRONMENT_FAILURES,
    ENVIRONMENT_TIMEOUTS,
    ROLLOUT_FAILURES,
    TEACHER_FAILURES,
    TEACHER_RETRIES,
    WITHOUT_TEACHER,
)
from verl_opd.services.outages import OutageWatch

_SECONDS_BETWEEN_LOOKS = 1.0


class RolloutWatch:
    def __init__(self, spec: RunSpec, say: Callable[[str], None]) -> None:
        self._max_failed_share = spec.max_failed_share
        self._outages = OutageWatch(spec.max_outage_seconds, say)
        self._always_logged = [TEACHER_FAILURES, TEACHER_RETRIES, ROLLOUT_FAILURES]
        if spec.environment:
            self._always_logged.append(ENVIRONMENT_FAILURES)
        if spec.has_prompt_fn:
            self._always_logged.append(WITHOUT_TEACHER)
        self._last_look = 0.0
        self.begin(expected_episodes=1)

    def begin(self, expected_episodes: int) -> None:
        self._expected, self._episodes, self._last_failure = expected_episodes, 0, ""
        self.counts = Counter(dict.fromkeys(self._always_logged, 0))

    @property
    def progress(self) -> tuple[int, int]:
        """The episodes that have ended, and those that are expected."""
        return min(self._episodes, self._expected), self._expected

    def glance(self, agents: Any) -> None:
        if time.monotonic() - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self.look(agents)

    def look(self, agents: Any) -> None:
        self._last_look = time.monotonic()
        reports = agents.take_reports()
        for report in reports:
            if report.fatal:
                raise UserError(report.fatal)
            self._episodes += report.episodes
            self.counts.update(report.counts)
            self._last_failure = report.last_failure or self._last_failure
        # Async rollouts run ahead, so more episodes than one step's may have ended.
        episodes = max(self._expected, self._episodes)
        unscored, unplayed = self.counts[TEACHER_FAILURES], self.counts[ROLLOUT_FAILURES]
        if unscored + unplayed > self._max_failed_share * episodes:
            raise UserError(
                f"Of {episodes} samples, {unscored} got no scores from the teacher and {unplayed} failed in rollout or "
                f"reward, which is more than distillation.teacher_requests.max_failed_share={self._max_failed_share}. "
                f"The last failure: {self._last_failure}"
            )
        if self.counts[ENVIRONMENT_TIMEOUTS] + unplayed >= episodes > 1:
            raise UserError(
                f"None of {episodes} episodes came to its end: the environment's steps timed out. "
                "Check its server, or raise openenv.timeout."
            )
        self._outages.look(status for report in reports for status in report.services)
