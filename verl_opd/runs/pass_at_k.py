"""pass@k of one prompt by the unbiased estimator of Chen et al. (arXiv:2107.03374), and its form for graded scores."""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The mean, over all ways to pick k of the scores, of the best one. For 0 and 1 it is 1 − C(n − c, k) / C(n, k)."""
    ordered, count = sorted(scores, reverse=True), len(scores)
    if not 1 <= k <= count:
        raise ValueError(f"k={k} must lie between 1 and the {count} scores.")
    if k == 1:  # so that it is rounded as the mean score is
        return fmean(scores)
    # By steps down from the best, so that equal scores give exactly that score, and no binomial is ever formed.
    steps, none_above = [ordered[0]], 1.0
    for above in range(1, count - k + 1):
        none_above *= (count - above + 1 - k) / (count - above + 1)
        steps.append(none_above * (ordered[above] - ordered[above - 1]))
    return math.fsum(steps)


def are_right_or_wrong(scores: Iterable[float]) -> bool:
    """Then 1 is right, and 0 and −1 are wrong."""
    return all(score in (-1, 0, 1) for score in scores)


def sizes_up_to(most: int, factor: int = 2) -> list[int]:
    """The values of k: the powers of `factor`, and `most` itself."""
    return sorted({most, *(size for power in range(most.bit_length()) if (size := factor**power) < most)})


def pass_rates(by_prompt: Collection[Sequence[float]], answers: int) -> dict[int, float]:
    """For k of 2 or more, and nothing for graded scores. A prompt with fewer than k scores counts with all of them."""
    if not (by_prompt and all(map(are_right_or_wrong, by_prompt))):
        return {}
    passes = [[float(score == 1) for score in scores] for scores in by_prompt]
    return {k: fmean(best_of_k(each, min(k, len(each))) for each in passes) for k in sizes_up_to(answers)[1:]}
