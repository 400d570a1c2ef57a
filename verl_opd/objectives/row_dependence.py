"""Finds whether a function's result for a row changes with the other rows or with the padding.

The rows are run together and then one by one. A function may be random, by any generator, so one difference proves
nothing: each way is run many times, and it counts only if all of one's results lie above all of the other's.
"""

from collections.abc import Callable, Sequence
from enum import Enum

import torch
from torch import Tensor

from verl_opd.objectives.made_up import MadeUpBatch

# [B, R, C]: the function's value and its gradients at each token.
Outcome = Callable[[MadeUpBatch], Tensor]

# Chance parts two sets of 20 like draws once in 7e10 times.
_DRAWS = 20
_COPIES, _MOST_NUMBERS_TO_COPY = 32, 2**16
_STANDARD_ERRORS = 6
_ROUNDING, _LEAST_GAP = 1e-4, 1e-7  # the first is relative to the row's largest


class Dependence(Enum):
    OTHER_ROWS = "the other rows"
    PADDING = "the padding"


def find_dependence(outcome: Outcome, batch: MadeUpBatch, *, may_draw: bool) -> Dependence | None:
    """`may_draw`: it calls a generator or takes in an array."""
    copies = _COPIES if max(each.numel() for each in batch.tensors.values()) <= _MOST_NUMBERS_TO_COPY else 1
    alone, padded = batch.rows(), batch.rows(padded=True)

    def differ(first: Sequence[MadeUpBatch], second: Sequence[MadeUpBatch]) -> bool:
        # Averaging over copies shows a difference under noise, and one that only a large batch has.
        if not any(_are_apart(outcome, first, second, count) for count in sorted({1, copies})):
            return False
        return not (may_draw and _is_noise_of_a_fixed_seed(outcome, first, second, copies))

    if not differ([batch], alone):
        return None
    return Dependence.OTHER_ROWS if differ([batch], padded) else Dependence.PADDING


def _are_apart(outcome: Outcome, first: Sequence[MadeUpBatch], second: Sequence[MadeUpBatch], copies: int) -> bool:
    draws = []
    for _ in range(_DRAWS):
        (one, rounding), (other, _) = (_by_token(outcome, batches, copies) for batches in (first, second))
        draws.append(torch.stack([one.mean(dim=0), other.mean(dim=0)]))
        lowest, highest = torch.stack(draws).aminmax(dim=0)
        if not (lowest - highest.flip(0) > rounding).any():
            return False
    return True


def _is_noise_of_a_fixed_seed(
    outcome: Outcome, first: Sequence[MadeUpBatch], second: Sequence[MadeUpBatch], copies: int
) -> bool:
    """A generator that is seeded in each call repeats itself, so only the copies of a row show how much it varies."""
    (one, rounding), (again, _), (other, _) = (_by_token(outcome, each, copies) for each in (first, first, second))
    variance = one.var(dim=0, correction=0) + other.var(dim=0, correction=0)
    if not (one.equal(again) and (variance.sqrt() > rounding).any()):
        return False
    gaps = (one.mean(dim=0) - other.mean(dim=0)).abs()
    return bool((gaps <= _STANDARD_ERRORS * (variance / copies).sqrt() + rounding).all())


def _by_token(outcome: Outcome, batches: Sequence[MadeUpBatch], copies: int) -> tuple[Tensor, Tensor]:
    """[copies, N, C] at the tokens that count, with each row's mean size after it; and what rounding explains."""
    rows = []
    for batch in batches:
        results = outcome(batch.repeated(copies)).double().unflatten(0, (copies, -1))
        for row, mask in enumerate(batch.mask):
            tokens = results[:, row, mask]
            rows.append(torch.cat([tokens, tokens.abs().mean(dim=1, keepdim=True)], dim=1))
    largest = torch.cat([row.abs().amax(dim=(0, 1)).expand(row.shape[1:]) for row in rows])
    return torch.cat(rows, dim=1), _ROUNDING * largest + _LEAST_GAP
