"""The autograd function of a linear head, and its backward walk over the tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from verl_opd.core.heads.tile_divergences import tiled_divergence
from verl_opd.core.heads.tile_forward import summarize
from verl_opd.core.heads.tiles import LOG2_E, IdsByTile, Projection, Request, spans, tile_sizes

# One output's share of the gradient at a tile of raw logits.
_Term = Callable[[Tensor, slice, slice], Tensor]


class TiledScores(torch.autograd.Function):
    """From hidden states to a few numbers a position. Backward makes each tile of logits again.

    Outputs: the tempered logits at `ids` [T, K]; the log-sum-exp of all the others [T], -inf if there are none; and,
    or None for each, the entropy [T], the divergence [T] and the top ids [T, topk].
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        teacher_hidden: Tensor | None,
        teacher_weight: Tensor | None,
        request: Request,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
        student = request.projection(hidden, weight)
        divergence = None
        if teacher_hidden is not None and teacher_weight is not None:
            divergence = tiled_divergence(student, teacher_hidden, teacher_weight, request)
        # What forward holds is gone before the weight's gradient is made, so up to that size it is free.
        summary = summarize(student, ids, divergence, request, weight.nbytes if ctx.needs_input_grad[1] else 0)

        ctx.request = request
        ctx.set_materialize_grads(False)
        # FSDP frees the weight's storage now and refills it before backward, so nothing else may refer to it.
        notes = summary.log2_others, summary.softmax_notes, summary.divergence_notes
        ctx.save_for_backward(hidden, weight, ids, teacher_hidden, teacher_weight, *notes)
        entropy = None
        if request.entropy:
            log2_mass, mean_logit = summary.softmax_notes.unbind(dim=1)
            entropy = (log2_mass / LOG2_E - mean_logit / request.temperature).clamp_(min=0)
        return (
            summary.picked.div_(request.temperature),
            summary.log2_others / LOG2_E,
            entropy,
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
        scale, temperature = student.scale, request.temperature

        def divergence_term(logits: Tensor, rows: slice, columns: slice) -> Tensor:
            return divergence.gradient(logits, rows, columns, notes[rows], per_divergence[rows])

        def entropy_term(logits: Tensor, rows: slice, columns: slice) -> Tensor:
            log2_mass, mean_logit = softmax_notes[rows].split(1, dim=1)
            probs = torch.add(-log2_mass, logits, alpha=scale, out=scratch[0].shaped(*logits.shape)).exp2_()
            deviation = torch.sub(mean_logit, logits, out=scratch[1].shaped(*logits.shape))
            return probs.mul_(deviation).mul_(per_entropy[rows])

        def scores_term(logits: Tensor, rows: slice, columns: slice) -> Tensor:
            slots, cells = ids_by_tile.within(rows, columns)
            grad = torch.add(others_shift[rows], logits, alpha=scale, out=logits).exp2_().mul_(per_others[rows])
            grad.view(-1).index_fill_(0, cells, 0).index_add_(0, cells, per_picked.index_select(0, slots))
            return grad

        # An output without a gradient gets no term. scores_term overwrites the logits, so it comes last.
        terms: list[_Term] = []
        if grad_divergence is not None:
            divergence = tiled_divergence(student, teacher_hidden, teacher_weight, request)
            per_divergence = grad_divergence[:, None] / temperature
            terms.append(divergence_term)
        if grad_entropy is not None:
            scratch = [student.buffer(), student.buffer()]
            per_entropy = grad_entropy[:, None] / temperature**2
            terms.append(entropy_term)
        if grad_picked is not None and grad_others is not None:  # the caller normalizes, so they come together
            ids_by_tile = IdsByTile(ids, request.vocab_size, tile_sizes(hidden.device).plain)
            per_picked, per_others = grad_picked.flatten() / temperature, grad_others[:, None] / temperature
            others_shift = -log2_others[:, None]
            terms.append(scores_term)

        return *_sum_gradients(student, terms, request, *ctx.needs_input_grad[:2]), None, None, None, None


def _sum_gradients(
    student: Projection, terms: list[_Term], request: Request, wants_hidden: bool, wants_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the hidden states, which autograd casts to their dtype, and of the weight."""
    shape, weight = tile_sizes(student.device).plain, student.weight
    row_spans = spans(len(student.hidden) if terms else 0, shape.rows)
    grad_hidden = weight.new_zeros(student.hidden.shape, dtype=request.dtype) if wants_hidden else None
    grad_weight = weight.new_empty(weight.shape) if wants_weight else None
    wide = student.buffer()
    # The vocabulary is the outer loop, so that a 16-bit weight needs an fp32 sum of only one tile's ids.
    for columns in spans(request.vocab_size, shape.columns):
        total = None
        if grad_weight is not None:
            share = grad_weight[columns]
            total = (share if share.dtype == request.dtype else wide.shaped(*share.shape)).zero_()
        for rows in row_spans:
            logits = student.logits(rows, columns)
            grad = terms[0](logits, rows, columns)
            for term in terms[1:]:
                grad += term(logits, rows, columns)
            student.backpropagate(grad, rows, columns, grad_hidden, total)
        if total is not None and total is not share:
            share.copy_(total)
    if grad_weight is not None:
        grad_weight[request.vocab_size :] = 0
    return grad_hidden, grad_weight
