"""What the report says of a run that went wrong."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    title: str
    detail: str
    overrides: Sequence[str] = ()  # to try one at a time, in this order
