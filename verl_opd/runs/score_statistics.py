"""How far a score can be trusted. The prompt is the unit, since the answers to one prompt are not independent."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)
_FLIPS = 4000
_SIGNS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class PromptScores:
    """A figure of each distinct prompt, such as its mean score."""

    scored: dict[str, float]  # without the answers whose reward failed
    at_worst: dict[str, float]  # with those at the bottom of the scale
    at_best: dict[str, float]

    @property
    def score(self) -> float | None:
        return fmean(self.scored.values()) if self.scored else None

    def interval(self, scale: tuple[float, float]) -> tuple[float, float]:
        return lower_limit(list(self.at_worst.values()), scale[0]), upper_limit(list(self.at_best.values()), scale[1])

    def is_better_than(self, other: "PromptScores", candidates: int = 1) -> bool:
        """Whatever the failed answers would have scored."""
        shared = [prompt for prompt in self.at_worst if prompt in other.at_best]
        ours, theirs = ([scores[prompt] for prompt in shared] for scores in (self.at_worst, other.at_best))
        return sum(ours) > sum(theirs) and differ_beyond_noise(ours, theirs, candidates)


def scale_of(scores: Collection[float]) -> tuple[float, float]:
    """The lowest and highest score that an unseen answer may get, judging by those that were seen."""
    lowest, highest = min(scores), max(scores)
    if lowest == highest and abs(highest) >= 1:  # a score of 1 throughout may be that of a reward of ±1
        return -abs(highest), abs(highest)
    return min(0.0, lowest), max(1.0, highest)


def lower_limit(by_prompt: Sequence[float], lowest: float) -> float:
    """Of the mean's 95% interval. It allows for rare prompts that score `lowest`, even if none was seen.

    It is Wilson's limit for all-or-nothing scores with the same mean and variance, where nothing is `lowest`.
    """
    gains = [max(0.0, score - lowest) for score in by_prompt]
    count, total, squares = len(gains), math.fsum(gains), math.fsum(gain * gain for gain in gains)
    if not squares:
        return lowest
    prize = squares / total
    return lowest + prize * lower_share(total / prize, count)


def lower_share(wins: float, count: int) -> float:
    """The lower limit of the share of wins, which need not be whole."""
    if wins <= 0:
        return 0.0
    # Without this correction, Wilson's interval covers 84% of the time at some means. Its two numbers are about the
    # least for which exact binomial sums give 93% at every mean and count.
    wins = max(0.0, wins - 0.7 / wins - 2 / count)
    share = (wins + _Z**2 / 2 - _Z * math.sqrt(wins * (1 - wins / count) + _Z**2 / 4)) / (count + _Z**2)
    return max(0.0, share)


def upper_limit(by_prompt: Sequence[float], highest: float) -> float:
    return -lower_limit([-score for score in by_prompt], -highest)


def differ_beyond_noise(first: Sequence[float], second: Sequence[float], candidates: int = 1) -> bool:
    """A paired test at 5%: swapping the two models' scores on random prompts seldom gives so large a difference.

    If the first was picked as the best of several `candidates`, they share those 5%.
    """
    import numpy  # the report's other parts start without it

    differences = numpy.subtract(first, second)
    differences, generator = differences[differences != 0], numpy.random.default_rng(0)
    seen, as_large = abs(differences.sum()) * (1 - 1e-9), 0
    at_once = max(1, _SIGNS_AT_ONCE // max(1, len(differences)))
    for done in range(0, _FLIPS, at_once):
        swaps = generator.integers(2, size=(min(at_once, _FLIPS - done), len(differences)), dtype=bool)
        as_large += int((abs(differences.sum() - 2 * (swaps @ differences)) >= seen).sum())
    return as_large < 0.05 * _FLIPS / candidates
