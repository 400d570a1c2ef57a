"""The forward and backward walks over the tiles of a linear head, as one autograd function."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from verl_opd.core.tile_divergences import TiledDivergence, tiled_divergence
from verl_opd.core.tile_reductions import RunningSoftmax, RunningTop
from verl_opd.core.tiles import LOG2_E, MASKED, IdsByTile, Projection, TileShape, first_copies, spans, tile_sizes


@dataclass(frozen=True)
class Request:
    """Everything about one call that is not a tensor."""

    temperature: float
    vocab_size: int
    dtype: torch.dtype
    entropy: bool = False
    topk: int = 0
    kind: str = ""  # this and what follows describe the divergence, if there is a teacher
    reverse_weight: float = 0.5
    merged_ids: tuple[int, ...] = ()

    def projection(self, hidden: Tensor, weight: Tensor) -> Projection:
        return Projection(hidden, weight, self.temperature, self.dtype)

    def divergence(self, student: Projection, hidden: Tensor, weight: Tensor) -> TiledDivergence:
        teacher = self.projection(hidden, weight)
        return tiled_divergence(student, teacher, self.kind, self.reverse_weight, self.merged_ids)


def _forward_shape(request: Request, device: torch.device, holds_strips: bool, gradient_bytes: int) -> TileShape:
    sizes = tile_sizes(device)
    shape = sizes.ranking if request.topk else sizes.plain
    if not holds_strips:
        return shape
    # Strips are gone before the weight's gradient is allocated, so up to its size they add nothing to the peak.
    free_rows = gradient_bytes // (2 * request.vocab_size * request.dtype.itemsize)
    rows = min(shape.rows, max(sizes.strip_rows, free_rows))
    return TileShape(rows, shape.columns * max(1, sizes.plain.rows * sizes.plain.columns // (rows * shape.columns)))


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
        count = len(hidden)
        student = request.projection(hidden, weight)
        divergence = None
        if teacher_hidden is not None and teacher_weight is not None:
            divergence = request.divergence(student, teacher_hidden, teacher_weight)
        holds_strips = divergence is not None and divergence.holds_strips
        shape = _forward_shape(request, hidden.device, holds_strips, weight.nbytes if ctx.needs_input_grad[1] else 0)
        ids_by_tile = IdsByTile(ids, request.vocab_size, shape)
        scratch = student.buffer()

        picked = hidden.new_zeros(ids.shape, dtype=request.dtype)
        log2_others = picked.new_empty(count)
        softmax_notes = picked.new_empty(count, 2) if request.entropy else None  # log2 of the mass, the mean logit
        values = picked.new_empty(count) if divergence else None
        divergence_notes = picked.new_empty(count, 3) if divergence else None
        top_ids = ids.new_empty(count, request.topk) if request.topk else None

        for rows in spans(count, shape.rows):
            softmax = RunningSoftmax(student.scale, scratch)
            top = RunningTop(request.topk, shape.columns) if request.topk else None
            if divergence:
                divergence.start()
            for columns in spans(request.vocab_size, shape.columns):
                logits = student.logits(rows, columns)
                if top:
                    top.add(logits, columns.start)
                if divergence:
                    divergence.add(logits, rows, columns)
                slots, cells = ids_by_tile.within(rows, columns)
                picked.view(-1).index_copy_(0, slots, logits.view(-1).index_select(0, cells))
                logits.view(-1).index_fill_(0, cells, MASKED)
                softmax.add(logits, logits if request.entropy else None, overwrite=not request.entropy)
            log2_others[rows] = softmax.log2_mass()
            if softmax_notes is not None:
                if ids.shape[1]:
                    # The tokens that were masked above come back as one more tile.
                    logits = picked[rows].masked_fill(~first_copies(ids[rows]), MASKED)
                    softmax.add(logits, logits)
                softmax_notes[rows] = torch.stack([softmax.log2_mass(), softmax.mean()], dim=1)
            if top and top_ids is not None:
                top_ids[rows] = top.ids()
            if divergence and values is not None and divergence_notes is not None:
                values[rows], divergence_notes[rows] = divergence.finish()

        ctx.request = request
        ctx.set_materialize_grads(False)
        # FSDP frees the weight's storage now and refills it before backward, so nothing else may refer to it.
        ctx.save_for_backward(
            hidden, weight, ids, teacher_hidden, teacher_weight, log2_others, softmax_notes, divergence_notes
        )
        entropy = None
        if softmax_notes is not None:
            entropy = (softmax_notes[:, 0] / LOG2_E - softmax_notes[:, 1] / request.temperature).clamp_(min=0)
        return picked.div_(request.temperature), log2_others / LOG2_E, entropy, values, top_ids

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
        shape = tile_sizes(hidden.device).plain
        scale, temperature = student.scale, request.temperature

        # Each term is one output's share of the gradient at the raw logits. The last may overwrite them.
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

        terms = []
        if grad_divergence is not None:
            divergence = request.divergence(student, teacher_hidden, teacher_weight)
            per_divergence = grad_divergence[:, None] / temperature
            terms.append(divergence_term)
        if grad_entropy is not None:
            scratch = [student.buffer(), student.buffer()]
            per_entropy = grad_entropy[:, None] / temperature**2
            terms.append(entropy_term)
        if grad_picked is not None and grad_others is not None:  # the caller normalizes, so they come together
            ids_by_tile = IdsByTile(ids, request.vocab_size, shape)
            per_picked, per_others = grad_picked.flatten() / temperature, grad_others[:, None] / temperature
            others_shift = -log2_others[:, None]
            terms.append(scores_term)

        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        grad_hidden = hidden.new_zeros(hidden.shape, dtype=request.dtype) if wants_hidden else None
        grad_weight = weight.new_zeros(weight.shape) if wants_weight else None
        wide = student.buffer()
        # The vocabulary is the outer loop, so that a 16-bit weight needs an fp32 sum of only one tile's rows.
        for columns in spans(request.vocab_size if terms else 0, shape.columns):
            total = None if grad_weight is None else grad_weight[columns]
            if total is not None and total.dtype != request.dtype:
                total = wide.shaped(*total.shape).zero_()
            for rows in spans(len(hidden), shape.rows):
                logits = student.logits(rows, columns)
                grad = terms[0](logits, rows, columns)
                for term in terms[1:]:
                    grad += term(logits, rows, columns)
                student.backpropagate(grad, rows, columns, grad_hidden, total)
            if grad_weight is not None and total is not None and total.dtype != weight.dtype:
                grad_weight[columns] = total
        return None if grad_hidden is None else grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None
