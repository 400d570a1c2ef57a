"""What the objectives ask of a model's output layer, whether it holds logits or only hidden states."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from verl_opd.core.divergences import Divergence


@dataclass(frozen=True)
class Scores:
    """A distribution at T positions, in fp32 or better."""

    ids: Tensor  # [T, K], int64. Ids may repeat within a row; NO_ID marks an unused slot.
    log_probs: Tensor  # [T, K]; ABSENT at NO_ID.
    # [T], the log of the mass of all tokens outside `ids`, or ABSENT if there are none. It is summed over those tokens
    # and not taken from 1, so value and gradient stay exact when `ids` hold nearly all the mass.
    rest: Tensor
    log_norm: Tensor  # [T], the log-sum-exp of the tempered logits
    entropy: Tensor | None = None  # [T]
    top_ids: Tensor | None = None  # [T, topk], the likeliest first
    divergence: Tensor | None = None  # [T], from a FullTeacher


@dataclass(frozen=True)
class FullTeacher:
    """A teacher's whole distribution, and the divergence to take from it. It gets no gradient."""

    hidden: Tensor  # [T, teacher width]
    weight: Tensor  # [V, teacher width], over exactly the ids that the student is scored on
    divergence: Divergence
    merged_ids: tuple[int, ...] = ()  # ids that count as one symbol on both sides


class Head(Protocol):
    """The softmax of `logits / temperature` over the first `vocab_size` ids (all of them by default)."""

    def score(
        self,
        ids: Tensor,
        *,
        temperature: float = 1.0,
        vocab_size: int | None = None,
        entropy: bool = False,
        topk: int = 0,
        teacher: FullTeacher | None = None,
    ) -> Scores:
        """Scores at `ids` [T, K]. All but the ids are differentiable."""

    def top(
        self, k: int, also: Tensor, *, temperature: float = 1.0, vocab_size: int | None = None, entropy: bool = False
    ) -> Scores:
        """Scores, without gradient, at the k likeliest ids (the likeliest first) followed by `also` [T, A]."""

    def rows(self, index: Tensor) -> "Head":
        """The same head at some of its positions."""
