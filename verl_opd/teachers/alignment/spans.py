"""The stretches of an answer that are aligned, each by itself."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Calls(IntEnum):
    """Where in a span the teacher's opening of a tool call stands for the student's."""

    NOWHERE = 0
    AT_THE_START = 1
    ANYWHERE = 2


class Span(NamedTuple):
    start: int  # these two count the teacher's tokens
    end: int
    live_tokens: int  # of the student's
    is_taught: int = True  # or else the teacher has no say on them, as on a tool call in another format than its own
    calls: int = Calls.NOWHERE


def flattened(spans: Sequence[Span]) -> list[int]:
    """A field cannot be empty, so a row with no span gets an empty one."""
    return [int(number) for span in spans or [Span(0, 0, 0)] for number in span]


def unflattened(numbers: Sequence[int]) -> list[Span]:
    width = len(Span._fields)
    spans = (Span(*numbers[start : start + width]) for start in range(0, len(numbers), width))
    return [span for span in spans if span.live_tokens]
