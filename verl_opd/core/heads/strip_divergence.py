"""Any divergence over the full vocabulary, by autograd on a few whole rows at a time.

It serves the functions that have no gradient derived by hand, with more time and memory than those take.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from verl_opd.core.heads.projection import Projection, Request
from verl_opd.core.heads.tiles import spans, tile_sizes
from verl_opd.core.log_probs import merge_columns


def _divergence(logits: Tensor, teacher_logits: Tensor, request: Request) -> Tensor:
    assert request.divergence
    sides = ((side / request.temperature).log_softmax(dim=1) for side in (logits, teacher_logits))
    return request.divergence(*(merge_columns(side, request.merged_ids) for side in sides))


def _strips(student: Projection) -> list[slice]:
    # Autograd holds about ten strips, where the hand-derived route holds two.
    return spans(len(student.hidden), max(1, tile_sizes(student.device).strip_rows // 4))


def _logits(projection: Projection, rows: slice, request: Request) -> Tensor:
    return projection.logits(
        rows, slice(0, request.vocab_size), projection.buffer().shaped(rows.stop - rows.start, request.vocab_size)
    )


class StripDivergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, request: Request
    ) -> Tensor:
        ctx.request = request
        ctx.save_for_backward(hidden, weight, teacher_hidden, teacher_weight)
        student, teacher = request.projection(hidden, weight), request.projection(teacher_hidden, teacher_weight)
        values = hidden.new_empty(len(hidden), dtype=request.dtype)
        for rows in _strips(student):
            values[rows] = _divergence(_logits(student, rows, request), _logits(teacher, rows, request), request)
        return values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, teacher_hidden, teacher_weight = ctx.saved_tensors
        request: Request = ctx.request
        student, teacher = request.projection(hidden, weight), request.projection(teacher_hidden, teacher_weight)
        grad_hidden, grad_weight = (
            tensor.new_zeros(tensor.shape, dtype=request.dtype) if wanted else None
            for tensor, wanted in zip((hidden, weight), ctx.needs_input_grad, strict=False)
        )
        for rows in _strips(student):
            logits, teacher_logits = _logits(student, rows, request), _logits(teacher, rows, request)
            with torch.enable_grad(), torch.autocast(hidden.device.type, enabled=False):
                values = _divergence(logits.requires_grad_(), teacher_logits, request)
                (grad,) = torch.autograd.grad(values, logits, upstream[rows])
            for columns in spans(request.vocab_size, tile_sizes(hidden.device).ranking.columns):
                total = None if grad_weight is None else grad_weight[columns]
                student.backpropagate(grad[:, columns], rows, columns, grad_hidden, total)
        # Autograd casts each gradient to its input's dtype.
        return grad_hidden, grad_weight, None, None, None
