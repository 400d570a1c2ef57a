"""What a cell of the data must be to reach a function as `row_NAME`."""

import math
from contextlib import suppress
from typing import Any

_BOOLEANS = {"true": True, "false": False}


def as_number(cell: Any) -> float | None:
    """A Python boolean, integer or finite float, or else None. A column from a CSV file holds them as text."""
    if math.prod(getattr(cell, "shape", (0,))) == 1:  # of numpy or torch
        cell = cell.item()
    if isinstance(cell, str):
        with suppress(ValueError):
            cell = _BOOLEANS[word] if (word := cell.strip().lower()) in _BOOLEANS else float(cell)
    return cell if isinstance(cell, int | float) and math.isfinite(cell) else None
