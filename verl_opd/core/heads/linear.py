"""The `Head` of a bias-free output layer, computed from its input without ever building the [T, V] logits."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from verl_opd.core.divergences import as_kl_blend
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.heads.strip_divergence import StripDivergence
from verl_opd.core.heads.tile_forward import find_top
from verl_opd.core.heads.tile_passes import TiledScores
from verl_opd.core.heads.tiles import Request, first_copies
from verl_opd.core.log_probs import ABSENT, NO_ID


class LinearHead:
    """The softmax of `hidden @ weight.T`, for `hidden` [T, H] and `weight` [V, H]. See `Head` for the methods.

    Results are fp32, or float64 if an input is, whatever autocast says. Backward reads `weight` again, and a
    teacher's weight too.
    """

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1] or not len(weight):
            raise ValueError(
                "hidden must be [T, H] and weight [V, H] with V >= 1, "
                f"but they are {list(hidden.shape)} and {list(weight.shape)}."
            )
        if not (hidden.is_floating_point() and weight.is_floating_point()):
            raise ValueError(f"hidden and weight must be floating point, but are {hidden.dtype} and {weight.dtype}.")
        self.hidden, self.weight = hidden, weight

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
        request = replace(self._request(temperature, vocab_size, topk), entropy=entropy)
        ids = _checked_ids(ids, len(self.hidden), NO_ID, request.vocab_size)
        teacher_layer: tuple[Tensor, Tensor] | tuple[None, None] = None, None
        if teacher is not None:
            _check_teacher(teacher, len(self.hidden), request.vocab_size)
            merged_ids = tuple(sorted(set(teacher.merged_ids)))
            request = replace(request, divergence=teacher.divergence, merged_ids=merged_ids)
            teacher_layer = teacher.hidden.detach(), teacher.weight.detach()
        fused = teacher is not None and as_kl_blend(teacher.divergence) is not None
        with torch.autocast(self.hidden.device.type, enabled=False):
            picked, others, entropies, divergence, top_ids = TiledScores.apply(
                self.hidden, self.weight, ids, *(teacher_layer if fused else (None, None)), request
            )
            if teacher is not None and not fused:
                divergence = StripDivergence.apply(self.hidden, self.weight, *teacher_layer, request)
            return Scores(ids, *_normalize(ids, picked, others), entropies, top_ids, divergence)

    @torch.no_grad()
    def top(
        self, k: int, also: Tensor, *, temperature: float = 1.0, vocab_size: int | None = None, entropy: bool = False
    ) -> Scores:
        if k == 0:
            return self.score(also, temperature=temperature, vocab_size=vocab_size, entropy=entropy)
        request = replace(self._request(temperature, vocab_size, k), entropy=entropy)
        also = _checked_ids(also, len(self.hidden), NO_ID, request.vocab_size)
        with torch.autocast(self.hidden.device.type, enabled=False):
            ids, picked, others, entropies = find_top(request.projection(self.hidden, self.weight), also, request)
            return Scores(ids, *_normalize(ids, picked, others), entropies)

    def rows(self, index: Tensor) -> "LinearHead":
        return LinearHead(self.hidden[index], self.weight)

    def _request(self, temperature: float, vocab_size: int | None, topk: int) -> Request:
        if vocab_size is None:
            vocab_size = len(self.weight)
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature={temperature} must be positive and finite.")
        if not 1 <= vocab_size <= len(self.weight):
            raise ValueError(f"vocab_size={vocab_size} must lie between 1 and the head's {len(self.weight)} rows.")
        if not 0 <= topk <= vocab_size:
            raise ValueError(f"topk={topk} must lie between 0 and the vocabulary's {vocab_size} ids.")
        dtype = torch.float64 if torch.float64 in (self.hidden.dtype, self.weight.dtype) else torch.float32
        return Request(temperature, vocab_size, dtype, topk=topk)


def head_log_probs(hidden: Tensor, weight: Tensor, ids: Tensor, *, temperature: float = 1.0) -> Tensor:
    """`log_softmax(hidden @ weight.T / temperature).gather(1, ids)`, without building the logits.

    The result is [T, K], in fp32 or better, and is differentiable once in `hidden` and `weight`.

    Args:
        hidden: [T, H], the input of the output layer.
        weight: [V, H].
        ids: [T, K], integers from 0 to V − 1. They may repeat within a row.
        temperature: divides the logits.
    """
    head = LinearHead(hidden, weight)
    return head.score(_checked_ids(ids, len(hidden), 0, len(weight)), temperature=temperature).log_probs


def _normalize(ids: Tensor, picked: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probs and rest, from the logits at `ids` [T, K] and the log-sum-exp of the other logits [T]."""
    symbols = torch.cat([picked.masked_fill(~first_copies(ids), -math.inf), others[:, None]], dim=1)
    # Subtracting the largest first keeps a log-prob near 0 clear of the rounding of a large normalizer.
    largest = symbols.detach().amax(dim=1, keepdim=True)
    log_mass = (symbols - largest).logsumexp(dim=1, keepdim=True)
    log_probs = (picked - largest - log_mass).masked_fill(ids == NO_ID, ABSENT)
    rest = (others[:, None] - largest - log_mass).squeeze(1).masked_fill(others == -math.inf, ABSENT)
    return log_probs, rest


def _checked_ids(ids: Tensor, positions: int, lowest: int, vocab_size: int) -> Tensor:
    if ids.ndim != 2 or len(ids) != positions:
        raise ValueError(f"ids must be [T, K] with T={positions}, as in hidden, but they are {list(ids.shape)}.")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"ids must be integers, but they are {ids.dtype}.")
    ids = ids.long().contiguous()
    if ids.numel():
        least, greatest = torch.stack(ids.aminmax()).tolist()
        if least < lowest or greatest >= vocab_size:
            stray = least if least < lowest else greatest
            raise ValueError(f"ids must lie between 0 and {vocab_size - 1}, but one is {stray}.")
    return ids


def _check_teacher(teacher: FullTeacher, positions: int, vocab_size: int) -> None:
    hidden, weight = teacher.hidden, teacher.weight
    if hidden.ndim != 2 or len(hidden) != positions or weight.shape != (vocab_size, hidden.shape[1]):
        raise ValueError(
            f"The teacher's hidden must be [{positions}, width] and its weight [{vocab_size}, width], "
            f"but they are {list(hidden.shape)} and {list(weight.shape)}."
        )
    if not all(0 <= merged_id < vocab_size for merged_id in teacher.merged_ids):
        raise ValueError(f"merged_ids={teacher.merged_ids} must lie between 0 and {vocab_size - 1}.")
