"""Finds the values of `progress` at which a function takes each of its branches."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A run never reaches 1, so a function may divide by 1 - progress, or index a list with it.
START, MIDDLE, END = 0.0, 0.5, 0.999
_GRID = (*(step / 100 for step in range(100)), END)
_MOST_THRESHOLDS = 100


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


def progress_of_each_branch(run: Callable[[float], object]) -> list[float]:
    """Calls `run` at each hundredth, and at and between all numbers with which it compares its argument."""
    thresholds: set[float] = set()
    noting, by_operations = _float_that_notes(thresholds), dict[frozenset[Any], list[float]]()
    for progress in _GRID:
        with Operations() as operations:
            run(noting(progress))
        by_operations.setdefault(frozenset(operations.seen), []).append(progress)
    edges = sorted({0.0, 1.0, *sorted(thresholds)[:_MOST_THRESHOLDS]})
    between = [(low + high) / 2 for low, high in pairwise(edges)]
    typical = [values[len(values) // 2] for values in by_operations.values()]
    return sorted({START, MIDDLE, END, *edges[:-1], *between, *typical})


def _float_that_notes(thresholds: set[float]) -> type[float]:
    def noting(comparison: str) -> Callable[[float, Any], Any]:
        def compare(self: float, other: Any) -> Any:
            if isinstance(other, float) and 0 < float(other) < 1:
                thresholds.add(float(other))
            return getattr(float, comparison)(self, other)

        return compare

    comparisons = {name: noting(name) for name in ("__lt__", "__le__", "__eq__", "__ne__", "__ge__", "__gt__")}
    return type("float", (float,), comparisons | {"__hash__": float.__hash__})
