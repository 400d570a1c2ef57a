"""What an objective needs, and what a teacher or an engine offers, as values of one type.

The passes that run, the tensors that travel and the launches that are refused all follow from comparing them.
"""

from dataclasses import dataclass
from enum import Enum


class Input(Enum):
    """Each value is its name in a message."""

    TEACHER_SCORES = "a teacher"
    TEACHER_STATES = "the teacher's hidden states"
    TEACHER_AT_CHOSEN_IDS = "the teacher's log-probs at the student's top k"
    TEACHER_ENTROPY = "the teacher's exact entropy"
    STUDENT_TOP_K = "the student's log-probs on the teacher's top k"
    DIRECT_LOSS = "a divergence"
    REWARDS = "task rewards"
    SCORED_ANSWERS = "the rewards of sampled answers"
    GROUPS = "several answers to each prompt"
    ADVANTAGE = "task rewards or the teacher term"
    REFERENCE = "the reference model"
    OLD_LOG_PROBS = "the log-probs from before the update"


@dataclass(frozen=True)
class Need:
    input: Input
    by: str  # who needs it, as the user would know them
    instead: str = ""  # what to set so that the need goes away
    teacher: str | None = None  # the one that it is asked of; None is each one with a weight

    def __str__(self) -> str:
        return f"{self.by} needs {self.input.value}"
