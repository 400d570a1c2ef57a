"""What a cell of the data must be to reach a function as `row_NAME`."""

import math
import numbers
from typing import Any


def as_number(cell: Any) -> float | None:
    """A Python boolean, integer or finite float, or else None."""
    if math.prod(getattr(cell, "shape", (0,))) == 1:  # of numpy or torch
        cell = cell.item()
    return cell if isinstance(cell, numbers.Real) and math.isfinite(cell) else None  # type: ignore[return-value]
