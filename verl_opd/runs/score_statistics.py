"""How far a score can be trusted. The prompt is the unit, since the answers to one prompt are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, variance

_Z = NormalDist().inv_cdf(0.975)
_FLIPS = 4000


def interval(by_prompt: Sequence[float], answers: int) -> tuple[float, float] | None:
    """The 95% interval of the mean. Scores from 0 to 1 get Wilson's, which keeps a width when all are equal."""
    count, mean = len(by_prompt), fmean(by_prompt)
    squared_error = variance(by_prompt) / count if count > 1 else 0.0
    if not all(0 <= score <= 1 for score in by_prompt):
        return (mean - _Z * squared_error**0.5, mean + _Z * squared_error**0.5) if count > 1 else None
    # Several answers to a prompt are worth somewhere between one trial and as many as they are.
    trials = min(answers, max(count, mean * (1 - mean) / squared_error)) if squared_error else count
    shrink = 1 + _Z**2 / trials
    centre = (mean + _Z**2 / (2 * trials)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / trials + (_Z / (2 * trials)) ** 2) / shrink
    return max(0.0, centre - half), min(1.0, centre + half)


def differ_beyond_noise(first: Sequence[float], second: Sequence[float]) -> bool:
    """A paired test at 5%: swapping the two models' scores on random prompts seldom gives so large a difference."""
    import numpy  # the report's other parts start without it

    differences = numpy.subtract(first, second)
    differences, generator = differences[differences != 0], numpy.random.default_rng(0)
    seen = abs(differences.sum()) * (1 - 1e-9)
    as_large = sum(abs(differences @ generator.choice([-1.0, 1.0], len(differences))) >= seen for _ in range(_FLIPS))
    return bool(as_large < 0.05 * _FLIPS)
