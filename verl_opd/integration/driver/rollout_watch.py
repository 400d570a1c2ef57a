"""Watches the agent workers while the trainer waits for rollouts, so that a failure is a named stop and no hang."""

import time
from collections import Counter
from typing import Any

from verl_opd.errors import UserError
from verl_opd.integration.rollout.reports import ROLLOUT_FAILURES, TEACHER_FAILURES, TEACHER_RETRIES

_SECONDS_BETWEEN_LOOKS = 1.0


class RolloutWatch:
    def __init__(self, max_failed_share: float) -> None:
        self._max_failed_share = max_failed_share
        self._last_look = 0.0
        self.begin(expected_episodes=1)

    def begin(self, expected_episodes: int) -> None:
        self._expected, self._episodes, self._last_failure = expected_episodes, 0, ""
        self.counts = Counter({TEACHER_FAILURES: 0, TEACHER_RETRIES: 0, ROLLOUT_FAILURES: 0})

    def glance(self, agents: Any) -> None:
        if time.monotonic() - self._last_look > _SECONDS_BETWEEN_LOOKS:
            self.look(agents)

    def look(self, agents: Any) -> None:
        self._last_look = time.monotonic()
        for report in agents.take_reports():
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
