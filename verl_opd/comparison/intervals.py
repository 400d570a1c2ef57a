"""How far a mean over seeds can be trusted. Seeds are few, so these rest on Student's t, as for normal scores."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean, variance

import mpmath

_LEVEL = 0.05


def _two_tails(t: float, freedom: float) -> float:
    return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True))


@functools.cache
def _quantile(freedom: int) -> float:
    return float(mpmath.findroot(lambda t: _two_tails(t, freedom) - _LEVEL, (1.9, 13), solver="anderson", tol=1e-20))


def interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """The mean's 95% interval. One score says nothing of the spread."""
    if len(scores) < 2:
        return None
    half = _quantile(len(scores) - 1) * math.sqrt(variance(scores) / len(scores))
    return fmean(scores) - half, fmean(scores) + half


def differ_beyond_noise(first: Sequence[float], second: Sequence[float], arms: int = 2) -> bool:
    """Welch's test at 5%. The pair was picked by its scores, so all pairs among the `arms` share those 5%."""
    if min(len(first), len(second)) < 2:
        return False
    errors = [variance(scores) / len(scores) for scores in (first, second)]
    if not (total := sum(errors)):  # a coarse score, such as an accuracy on few prompts, ties by chance
        return False
    freedom = 1 / ((errors[0] / total) ** 2 / (len(first) - 1) + (errors[1] / total) ** 2 / (len(second) - 1))
    return _two_tails((fmean(first) - fmean(second)) / math.sqrt(total), freedom) < _LEVEL / math.comb(arms, 2)
