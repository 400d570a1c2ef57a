"""The `Head` of a bias-free output layer, computed from its input without ever building the [T, V] logits.

Backward repeats the logits' product, so a wide head takes at least 4/3 of the time of the three bare products. Making
the gradient in forward would spare that, but it needs each token's share of the loss, which token weights, importance
weights and rejection settle only after the head. It would also need an fp32 sum of the weight's whole gradient: 1.2 GB
for Qwen's vocabulary at a width of 2,048.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from verl_opd.core.divergences import as_kl_blend
from verl_opd.core.heads.kernel_choice import passes_for, require_known
from verl_opd.core.heads.passes import Passes, RawScores
from verl_opd.core.heads.projection import Request
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.heads.strip_divergence import StripDivergence
from verl_opd.core.heads.tiles import require_ids_between
from verl_opd.core.log_probs import ABSENT, NO_ID


class LinearHead:
    """The softmax of `hidden @ weight.T`, for `hidden` [T, H] and `weight` [V, H]. See `Head` for the methods.

    Results are fp32, or float64 if an input is, whatever autocast says. Backward reads `weight` again, and a
    teacher's weight too.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, kernel: str = "auto") -> None:
        if hidden.ndim != 2 or weight.ndim != 2 or hidden.shape[1] != weight.shape[1] or not len(weight):
            raise ValueError(
                "hidden must be [T, H] and weight [V, H] with V >= 1, "
                f"but they are {list(hidden.shape)} and {list(weight.shape)}."
            )
        if not (hidden.is_floating_point() and weight.is_floating_point()):
            raise ValueError(f"hidden and weight must be floating point, but are {hidden.dtype} and {weight.dtype}.")
        require_known(kernel)
        self.hidden, self.weight, self._kernel, self.size = hidden, weight, kernel, len(weight)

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
        ids, teacher_layer = _checked_ids(ids, len(self.hidden)), None
        if teacher is not None:
            _check_teacher(teacher, len(self.hidden), request.vocab_size)
            merged_ids = tuple(sorted(set(teacher.merged_ids)))
            request = replace(request, divergence=teacher.divergence, merged_ids=merged_ids)
            teacher_layer = teacher.hidden.detach(), teacher.weight.detach()
        fused = teacher is not None and as_kl_blend(teacher.divergence) is not None
        with torch.autocast(self.hidden.device.type, enabled=False):
            distinct, first_slots = _without_repeats(ids)
            raw = self._passes(request).score(
                self.hidden, self.weight, distinct, teacher_layer if fused else None, request
            )
            if teacher_layer and not fused:
                raw = replace(raw, divergence=StripDivergence.apply(self.hidden, self.weight, *teacher_layer, request))
            scores = _normalized(raw)
        return replace(scores, ids=ids, log_probs=scores.log_probs.gather(1, first_slots))

    @torch.no_grad()
    def top(
        self, k: int, also: Tensor, *, temperature: float = 1.0, vocab_size: int | None = None, entropy: bool = False
    ) -> Scores:
        if k == 0:
            return self.score(also, temperature=temperature, vocab_size=vocab_size, entropy=entropy)
        request = replace(self._request(temperature, vocab_size, k), entropy=entropy)
        also = _checked_ids(also, len(self.hidden))
        with torch.autocast(self.hidden.device.type, enabled=False):
            return _normalized(self._passes(request).top(self.hidden, self.weight, also, request))

    def rows(self, index: Tensor) -> "LinearHead":
        return LinearHead(self.hidden[index], self.weight, self._kernel)

    def _passes(self, request: Request) -> Passes:
        return passes_for(self._kernel, self.hidden.device, request.dtype)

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


def head_log_probs(
    hidden: Tensor, weight: Tensor, ids: Tensor, *, temperature: float = 1.0, kernel: str = "auto"
) -> Tensor:
    """`log_softmax(hidden @ weight.T / temperature).gather(1, ids)`, without building the logits.

    The result is [T, K], in fp32 or better, and is differentiable once in `hidden` and `weight`.

    Args:
        hidden: [T, H], the input of the output layer.
        weight: [V, H].
        ids: [T, K], integers from 0 to V − 1. They may repeat within a row.
        temperature: divides the logits.
        kernel: `triton`, `torch`, or `auto`, which takes Triton on a GPU where its kernels pass a quick check.
    """
    head, ids = LinearHead(hidden, weight, kernel), _checked_ids(ids, len(hidden))
    require_ids_between(ids, 0, len(weight))
    return head.score(ids, temperature=temperature).log_probs


def _without_repeats(ids: Tensor) -> tuple[Tensor, Tensor]:
    """`ids` with NO_ID for each repeat within a row, and the slot of each id's first copy."""
    ordered, slots = ids.sort(dim=1, stable=True)
    first_slots = slots.gather(1, torch.searchsorted(ordered, ids))
    return ids.where(first_slots == torch.arange(ids.shape[1], device=ids.device), NO_ID), first_slots


def _normalized(raw: RawScores) -> Scores:
    logits = torch.cat([raw.picked, raw.others[:, None]], dim=1)
    symbols = logits.where(torch.nn.functional.pad(raw.is_first, (0, 1), value=True), -math.inf)
    # Subtracting the largest first keeps a log-prob near 0 clear of the rounding of a large normalizer.
    largest = symbols.detach().amax(dim=1, keepdim=True)
    log_mass = (symbols - largest).logsumexp(dim=1, keepdim=True)
    picked, others = (logits - largest - log_mass).split([raw.ids.shape[1], 1], dim=1)
    log_probs, rest = (
        picked.masked_fill(raw.ids < 0, ABSENT),
        others.squeeze(1).masked_fill(raw.others == -math.inf, ABSENT),
    )
    return Scores(raw.ids, log_probs, rest, (largest + log_mass).squeeze(1), raw.entropy, raw.top_ids, raw.divergence)


def _checked_ids(ids: Tensor, positions: int) -> Tensor:
    if ids.ndim != 2 or len(ids) != positions:
        raise ValueError(f"ids must be [T, K] with T={positions}, as in hidden, but they are {list(ids.shape)}.")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ValueError(f"ids must be integers, but they are {ids.dtype}.")
    return ids.long().contiguous()


def _check_teacher(teacher: FullTeacher, positions: int, vocab_size: int) -> None:
    hidden, weight = teacher.hidden, teacher.weight
    if hidden.ndim != 2 or len(hidden) != positions or weight.shape != (vocab_size, hidden.shape[1]):
        raise ValueError(
            f"The teacher's hidden must be [{positions}, width] and its weight [{vocab_size}, width], "
            f"but they are {list(hidden.shape)} and {list(weight.shape)}."
        )
    if not all(0 <= merged_id < vocab_size for merged_id in teacher.merged_ids):
        raise ValueError(f"merged_ids={teacher.merged_ids} must lie between 0 and {vocab_size - 1}.")
