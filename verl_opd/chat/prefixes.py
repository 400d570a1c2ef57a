"""How far two texts, or two lists of tokens, agree from their start."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
