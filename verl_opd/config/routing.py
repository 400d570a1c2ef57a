"""Which teachers a row gets, by its value in the column `distillation.teacher_key`."""

from collections import Counter
from collections.abc import Sequence

EVERY_ROW = "*"


def key_fits(key: str, value: object) -> bool:
    return key in (EVERY_ROW, str(value))


def seats_of(keys: Sequence[str]) -> list[int]:
    """Teachers that can share a row get different seats, and those with different keys share the same ones.

    A row has fields for each seat, and the student is compared once for each. So routing alone costs nothing.
    """
    for_all, taken, seats = keys.count(EVERY_ROW), Counter[str](), []
    for key in keys:
        seats.append(taken[key] + (0 if key == EVERY_ROW else for_all))
        taken[key] += 1
    return seats
