"""Finds the moments of a run at which a function takes each of its branches."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A run never reaches 1, so a function may divide by 1 - progress, or index a list with it.
START, MIDDLE, END = 0.0, 0.5, 0.999
_GRID = (*(step / 100 for step in range(100)), END)
_MOST_THRESHOLDS = 100
_ROUNDING = 1e-6


class Operations(TorchDispatchMode):
    """Notes what torch is asked to do, which tells one branch from another."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[Any, Any]] = set()
        self.may_draw = False

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **(options or {}))
        self.seen.add((operation, getattr(result, "ndim", None)))
        # The numbers of any other generator come in as an array.
        is_array = operation is torch.ops.aten.lift_fresh.default and result.numel() > 1
        self.may_draw |= is_array or torch.Tag.nondeterministic_seeded in operation.tags
        return result


def step_at(progress: float, steps: int) -> int:
    return 1 + int(progress * steps + _ROUNDING)


def progress_of_each_branch(run: Callable[[float, int], object], steps: int) -> list[float]:
    """Calls `run` with the progress and the step at each hundredth, and notes the numbers that it compares them with.

    Gives those, the values between them, and one value for each set of operations.
    """
    thresholds: set[float] = set()
    noting_progress = _number_that_notes(float, thresholds.add)
    noting_step = _number_that_notes(int, lambda other: thresholds.update(((other - 1) / steps, other / steps)))
    by_operations: dict[frozenset[Any], list[float]] = {}
    for progress in _GRID:
        with Operations() as operations:
            run(noting_progress(progress), noting_step(step_at(progress, steps)))
        by_operations.setdefault(frozenset(operations.seen), []).append(progress)
    edges = sorted({0.0, 1.0, *sorted(each for each in thresholds if 0 < each < 1)[:_MOST_THRESHOLDS]})
    between = [(low + high) / 2 for low, high in pairwise(edges)]
    typical = [values[len(values) // 2] for values in by_operations.values()]
    return sorted({START, MIDDLE, END, *edges[:-1], *between, *typical})


def _number_that_notes(kind: type, note: Callable[[float], object]) -> type:
    def noting(comparison: str) -> Callable[[Any, Any], Any]:
        def compare(self: Any, other: Any) -> Any:
            if isinstance(other, int | float):
                note(float(other))
            return getattr(kind, comparison)(self, other)

        return compare

    comparisons = {name: noting(name) for name in ("__lt__", "__le__", "__eq__", "__ne__", "__ge__", "__gt__")}
    return type(kind.__name__, (kind,), comparisons | {"__hash__": kind.__hash__})
