"""What an agent loop tells its worker, and the worker the trainer."""

from collections import Counter
from dataclasses import dataclass, field

from verl_opd.services.service import Status

# Keys of `AgentLoopOutput.extra_fields` through which a loop speaks to the worker.
EVENTS = "opd_events"  # counts to log, by metric name
ADDED_MESSAGES = "opd_added_messages"  # what the loop put after the row's prompt
EXCHANGES = "opd_exchanges"  # each of the student's turns, as a `transcripts.Exchange`. It is not stored
# And from the worker to the trainer, if bytes are compared: how many tokens of an answer are the student's own.
OWN_TOKENS = "opd_own_tokens"

TEACHER_FAILURES = "training/teacher_failures"
TEACHER_RETRIES = "training/teacher_retries"
ROLLOUT_FAILURES = "training/rollout_failures"
REWARD_FAILURES = "training/reward_failures"
WITHOUT_TEACHER = "training/samples_without_teacher"
ENVIRONMENT_FAILURES = "openenv/failures"
ENVIRONMENT_RETRIES = "openenv/retries"
ENVIRONMENT_TIMEOUTS = "openenv/timeouts"


@dataclass
class AgentReport:
    """What has happened in training, or in validation, since the trainer last asked."""

    episodes: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    last_failure: str | None = None
    fatal: str | None = None
    services: list[Status] = field(default_factory=list)  # as they are now
