"""How well a figure ranks better answers above worse ones: the AUROC, with an interval whose unit is the prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from verl_opd.runs.score_statistics import lower_limit, lower_share, upper_limit

Ranked = tuple[float, float]  # an answer's score, and the figure that is to predict it


@dataclass(frozen=True)
class Auroc:
    value: float
    low: float
    high: float
    prompts: int  # that it rests on


def concordance(answers: Sequence[Ranked]) -> float | None:
    """Of the pairs with different scores, the share in which the better one has the higher figure. A tie is half."""
    import numpy  # the report's other parts start without it

    scores, figures = numpy.array(answers, dtype=float).reshape(-1, 2).T
    pairs, lead = 0, 0.0
    for score, figure in answers:
        worse = figures[scores < score]
        pairs, lead = pairs + len(worse), lead + float(numpy.sign(figure - worse).sum())
    return (1 + lead / pairs) / 2 if pairs else None


def within_prompts(prompts: Sequence[Sequence[Ranked]]) -> Auroc | None:
    """Only answers to one prompt are paired, so that its difficulty plays no part. Each prompt counts once."""
    shares = [share for share in map(concordance, prompts) if share is not None]
    return Auroc(fmean(shares), lower_limit(shares, 0), upper_limit(shares, 1), len(shares)) if shares else None


def across_prompts(prompts: Sequence[Sequence[Ranked]]) -> Auroc | None:
    """Each prompt counts once, with the means of its answers."""
    means = [(fmean(score for score, _ in each), fmean(figure for _, figure in each)) for each in prompts]
    if (share := concordance(means)) is None:
        return None
    # All pairs together vary no more than the most pairs that share no prompt (Hoeffding, 1963).
    pairs = min(len(means) // 2, len(means) - max(Counter(score for score, _ in means).values()))
    return Auroc(share, lower_share(share * pairs, pairs), 1 - lower_share((1 - share) * pairs, pairs), len(means))
