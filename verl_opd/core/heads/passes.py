"""What a linear head asks of its kernels. `tile_passes` and `triton_passes` each provide it."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from verl_opd.core.heads.projection import Request


@dataclass(frozen=True)
class RawScores:
    """`Scores` before they are normalized."""

    ids: Tensor  # [T, K]
    is_first: Tensor  # [T, K], false at an id's repeats and at unused slots
    picked: Tensor  # [T, K], the tempered logits at the ids
    others: Tensor  # [T], the log-sum-exp of all the other tempered logits; -inf if there are none
    entropy: Tensor | None = None
    top_ids: Tensor | None = None
    divergence: Tensor | None = None


class Passes(Protocol):
    def score(
        self, hidden: Tensor, weight: Tensor, ids: Tensor, teacher: tuple[Tensor, Tensor] | None, request: Request
    ) -> RawScores:
        """At `ids` with no repeats in a row. `teacher` is its hidden states and weight, for a `KlBlend`."""

    def top(self, hidden: Tensor, weight: Tensor, also: Tensor, request: Request) -> RawScores:
        """At the `request.topk` likeliest ids followed by `also`, without gradient."""
