"""The target of a teacher with another tokenizer: of all that its scores allow, the one nearest to the student.

The teacher's own distribution is among those, so a student that has it gets no gradient.

The mass that is still with the answer is a range. The student's earlier tokens give one estimate within it, and its
later tokens another. Of the values between the two, the one nearest to the likeliest exits' is taken. The other cells
get the student's own masses, scaled by one factor and clamped to their bounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from verl_opd.core.log_probs import ABSENT
from verl_opd.core.symbols import SymbolScores

# The log of the factor on the student's masses. Reverse KL would make much of a cell emptied by a mere estimate.
_LEAST_SHIFT, _MOST_SHIFT = -2.0, 62.0
_ODD_SHIFT = -1.0
_HALVINGS, _ROUNDING = 26, 1e-5


@dataclass(frozen=True)
class Bounds:
    """At T tokens, beside the floors. Masses are logs, and shares of the most that may be with the answer so far."""

    ceilings: Tensor  # [T, K + 1], with the tail last
    folds: Tensor  # [T, K], see `cells`
    answer_cell: Tensor  # [T], the place of the answer's token among the cells, or K
    least: Tensor  # [T], that is still with the answer after the token
    likeliest: Tensor  # [T], the same
    is_odd: Tensor  # [T], whether the student's encoder would not give the token
    is_first: Tensor  # [T], of a stretch that is aligned by itself

    @staticmethod
    def joined(parts: Sequence["Bounds"]) -> "Bounds":
        return Bounds(*(torch.cat([getattr(part, each.name) for part in parts]) for each in fields(Bounds)))

    @staticmethod
    def none(k: int) -> "Bounds":
        values = torch.zeros(0)
        folds = torch.zeros(0, k, dtype=torch.int8)
        return Bounds(torch.zeros(0, k + 1), folds, values.long(), values, values, values.bool(), values.bool())

    def to(self, device: torch.device) -> "Bounds":
        return Bounds(*(getattr(self, each.name).to(device) for each in fields(self)))


@torch.no_grad()
def nearest_target(
    floors: SymbolScores, bounds: Bounds, student: SymbolScores, earlier_sampled: Tensor, starts_answer: Tensor
) -> SymbolScores:
    """For whole answers in a row. `floors.sampled` is the step in the most that may be with the answer.

    `earlier_sampled` is the student's `sampled` from before the batch's first update.
    """
    after = _mass_after(earlier_sampled - floors.sampled, bounds, starts_answer)
    before = after.roll(1).masked_fill(starts_answer, 0)
    sampled = floors.sampled + after - before
    # A second spelling of a text would get that text's mass a second time.
    sampled = torch.where(bounds.is_odd, torch.minimum(sampled, earlier_sampled + _ODD_SHIFT), sampled)

    cells, low, high = student.with_tail(), floors.with_tail() - before[:, None], bounds.ceilings - before[:, None]
    # The answer's own cell also holds the longer tokens that fold to it.
    answer_cell = bounds.answer_cell[:, None]
    folded = (cells.gather(1, answer_cell)[:, 0].exp() - student.sampled.exp()).clamp(min=0).log()
    is_answer = torch.arange(cells.shape[1], device=answer_cell.device) == answer_cell
    is_answer[:, -1] = False
    settled = torch.logaddexp(sampled, folded)[:, None].clamp(low, high)
    target = _scaled_into(cells, torch.where(is_answer, settled, low), torch.where(is_answer, settled, high))
    return replace(floors, log_probs=target[:, :-1], tail=target[:, -1], sampled=sampled)


def _mass_after(gaps: Tensor, bounds: Bounds, starts_answer: Tensor) -> Tensor:
    """[T]: the mass that is with the answer after each token, where the student's own probabilities must tell.

    Its earlier tokens give one estimate and its later ones another. They agree for a perfect student. For any other,
    the value between them that is nearest to the likeliest one decides which token is blamed.
    """
    least, most = bounds.least, torch.zeros_like(gaps)
    first = gaps.clamp(least, most)
    forward = _clamped_sums(gaps, torch.where(starts_answer, first, least), torch.where(starts_answer, first, most))
    is_last = starts_answer.roll(-1)
    reverse = (-gaps.roll(-1), torch.where(is_last, forward, least), torch.where(is_last, forward, most))
    backward = _clamped_sums(*(each.flip(0) for each in reverse)).flip(0)
    return bounds.likeliest.clamp(torch.minimum(forward, backward), torch.maximum(forward, backward))


def _clamped_sums(steps: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Solves x[t] = clamp(x[t − 1] + steps[t], low[t], high[t]) in log2(T) rounds. low[0] must equal high[0]."""
    steps, limits, span = steps.clone(), torch.stack([low, high]), 1
    while span < len(steps):
        limits[:, span:] = (limits[:, :-span] + steps[span:]).clamp(limits[0, span:], limits[1, span:])
        steps[span:] = steps[:-span] + steps[span:]
        span *= 2
    return limits[0]


def _scaled_into(student: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The student's masses, scaled as little as makes them sum to 1 once each is clamped. No f-divergence is nearer."""

    def excess(shift: Tensor) -> Tensor:
        return (student + shift).clamp(low, high).clamp(min=-80).exp().sum(dim=1, keepdim=True) - 1

    near = torch.zeros_like(student[:, :1])
    sign = excess(near).sign()
    far = torch.where(sign > 0, _LEAST_SHIFT, _MOST_SHIFT).to(near)
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        is_short = sign * excess(middle) > _ROUNDING
        near, far = torch.where(is_short, middle, near), torch.where(is_short, far, middle)
    return (student + near).clamp(low, high).log_softmax(dim=1).clamp(min=ABSENT)
