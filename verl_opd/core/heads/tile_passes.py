"""A linear head's passes in plain torch, by tiles: the autograd function, and its backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from verl_opd.core.heads.passes import RawScores
from verl_opd.core.heads.projection import Request
from verl_opd.core.heads.tile_divergences import tiled_divergence
from verl_opd.core.heads.tile_forward import find_top, summarize
from verl_opd.core.heads.tiles import LOG2_E, IdsByTile, KeptLogits, first_copies, require_ids_between, tile_sizes
from verl_opd.core.log_probs import NO_ID

# One output's share of the gradient at a tile of raw logits.
_Term = Callable[[Tensor, slice, slice], Tensor]


def score(
    hidden: Tensor, weight: Tensor, ids: Tensor, teacher: tuple[Tensor, Tensor] | None, request: Request
) -> RawScores:
    require_ids_between(ids, NO_ID, request.vocab_size)
    trains_weight = weight.requires_grad and torch.is_grad_enabled()
    picked, others, entropy, divergence, top_ids = _TiledScores.apply(
        hidden, weight, ids, *(teacher or (None, None)), request, trains_weight
    )
    return RawScores(ids, ids >= 0, picked, others, entropy, top_ids, divergence)


def top(hidden: Tensor, weight: Tensor, also: Tensor, request: Request) -> RawScores:
    require_ids_between(also, NO_ID, request.vocab_size)
    ids, picked, others, entropy = find_top(request.projection(hidden, weight), also, request)
    return RawScores(ids, first_copies(ids), picked, others, entropy)


def _room_for_logits(weight: Tensor, count: int, request: Request) -> KeptLogits | None:
    """None where too few of the `count` positions would fit to be worth the gradient's early allocation."""
    fitting = min(count, weight.shape[1], tile_sizes(weight.device).plain.rows)
    return KeptLogits(weight, fitting) if weight.dtype == request.dtype and 0 < count <= 8 * fitting else None


class _TiledScores(torch.autograd.Function):
    """From hidden states to a few numbers a position, as in `RawScores`. Backward makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        teacher_hidden: Tensor | None,
        teacher_weight: Tensor | None,
        request: Request,
        trains_weight: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
        student = request.projection(hidden, weight)
        divergence = None
        if teacher_hidden is not None and teacher_weight is not None:
            divergence = tiled_divergence(student, teacher_hidden, teacher_weight, request)
        has_backwards_tiles = not (request.topk or (divergence and divergence.holds_strips))
        kept = _room_for_logits(weight, len(hidden), request) if trains_weight and has_backwards_tiles else None
        # What forward holds is gone before the weight's gradient is made, so up to that size it is free.
        summary = summarize(student, ids, divergence, request, weight.nbytes if trains_weight else 0, kept)

        ctx.request, ctx.kept = request, kept
        ctx.set_materialize_grads(False)
        # FSDP frees the weight's storage now and refills it before backward, so nothing else may refer to it.
        notes = summary.log2_others, summary.softmax_notes, summary.divergence_notes
        ctx.save_for_backward(hidden, weight, ids, teacher_hidden, teacher_weight, *notes)
        return (
            summary.picked.div_(request.temperature),
            summary.log2_others / LOG2_E,
            summary.entropy if request.entropy else None,
            summary.divergence if divergence else None,
            summary.top_ids if request.topk else None,
        )

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any,
        grad_picked: Tensor | None,
        grad_others: Tensor | None,
        grad_entropy: Tensor | None,
        grad_divergence: Tensor | None,
        _: None,
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, ids, teacher_hidden, teacher_weight, log2_others, softmax_notes, notes = ctx.saved_tensors
        request: Request = ctx.request
        student = request.projection(hidden, weight)
        scale, temperature, shape = student.scale, request.temperature, tile_sizes(hidden.device).plain
        kept, ctx.kept = ctx.kept, None  # a second backward finds a gradient there

        def divergence_term(logits: Tensor, rows: slice, columns: slice) -> Tensor:
            return divergence.gradient(logits, rows, columns, notes[rows], per_divergence[rows])

        def entropy_term(logits: Tensor, rows: slice, columns: slice) -> Tensor:
            log2_mass, mean = softmax_notes[rows].split(1, dim=1)
            log2_probs = torch.add(-log2_mass, logits, alpha=scale, out=scratch[0].shaped(*logits.shape))
            deviation = torch.sub(mean, log2_probs, out=scratch[1].shaped(*logits.shape))
            return log2_probs.exp2_().mul_(deviation).mul_(per_entropy[rows])

        def scores_term(logits: Tensor, rows: slice, columns: slice) -> Tensor:
            slots, cells = ids_by_tile.within(rows, columns)
            grad = torch.add(others_shift[rows], logits, alpha=scale, out=logits).exp2_().mul_(per_others[rows])
            grad.view(-1).index_copy_(0, cells, per_picked.index_select(0, slots))
            return grad

        # An output without a gradient gets no term. scores_term overwrites the logits, so it comes last.
        terms: list[_Term] = []
        if grad_divergence is not None:
            divergence = tiled_divergence(student, teacher_hidden, teacher_weight, request)
            per_divergence = grad_divergence[:, None] / temperature
            terms.append(divergence_term)
        if grad_entropy is not None:
            scratch = [student.buffer(), student.buffer()]
            per_entropy = grad_entropy[:, None] / (temperature * LOG2_E)
            terms.append(entropy_term)
        if grad_picked is not None and grad_others is not None:  # the caller normalizes, so they come together
            ids_by_tile = IdsByTile(ids, request.vocab_size, shape)
            per_picked, per_others = grad_picked.flatten() / temperature, grad_others[:, None] / temperature
            others_shift = -log2_others[:, None]
            terms.append(scores_term)

        tile = student.buffer()

        def gradient_at(rows: slice, columns: slice) -> Tensor:
            logits = tile.shaped(rows.stop - rows.start, columns.stop - columns.start)
            restored = kept.restore(logits, rows, columns) if kept else 0
            if restored < len(logits):
                student.logits(slice(rows.start + restored, rows.stop), columns, logits[restored:])
            grad = terms[0](logits, rows, columns)
            for term in terms[1:]:
                grad += term(logits, rows, columns)
            return grad

        covered, memory = request.vocab_size if terms else 0, kept.memory if kept else None
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        return *student.gradients(gradient_at, shape, covered, wants_hidden, wants_weight, memory), *[None] * 5
