"""What a rule can say about a config."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from verl_opd.errors import UserError, printable

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
LOSS = "distillation.distillation_loss"
_NEXT_LINE = "\n  "  # within one refusal


@dataclass(frozen=True)
class Refusal:
    """Names the key, why it cannot work, and the override that would."""

    text: str


@dataclass(frozen=True)
class Caution:
    """Legal, but unwise."""

    text: str


@dataclass(frozen=True)
class Note:
    """A line of the plan."""

    label: str
    text: str


@dataclass(frozen=True)
class Untested:
    """A setting or a release with which we have never run."""

    what: str
    is_selftested: bool = True  # whether `verl-opd selftest` would tell


@dataclass(frozen=True)
class Rewrite:
    key: str
    value: Any
    why: str | None  # None for filling in a default, which the plan does not list


@dataclass(frozen=True)
class Removal:
    key: str


Findings = Iterator[Refusal | Caution | Note | Untested | Rewrite | Removal]


class Refused(UserError):
    def __init__(self, refusals: list[str]) -> None:
        self.refusals = refusals
        count = "1 problem" if len(refusals) == 1 else f"{len(refusals)} problems"
        shown = (_NEXT_LINE.join(map(printable, text.split(_NEXT_LINE))) for text in refusals)
        super().__init__("\n- ".join([f"verl-opd refuses this run ({count}):", *shown]))
