"""A linear head's passes on a GPU: torch's matrix products, each followed by one Triton kernel. None waits for it.

Forward goes by strips of whole rows, so that no kernel carries a state from one launch to the next. Backward goes
by tiles of many rows, so that a tile gives the weight's gradient at its ids in one product. On Hopper, a pass with no
ranking and no teacher's logits fuses the kernel into its product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from verl_opd.core.heads import triton_fused_passes as fused
from verl_opd.core.heads import triton_kernels as kernels
from verl_opd.core.heads.passes import RawScores
from verl_opd.core.heads.projection import Projection, Request, TeacherLogits
from verl_opd.core.heads.tiles import MASKED, TileBuffer, TileShape, first_copies, spans


@dataclass(frozen=True)
class Sizes:
    """Each strip or tile reads a whole operand again, so few large ones are best."""

    budget: int = 800 << 20  # bytes, for the tiles and the fp32 sum of the hidden states' gradient
    least_budget: int = 256 << 20  # for the tiles, however large that sum is
    small_budget: int = 80 << 20  # above this, the tiles also stay within a quarter of the whole logits
    tile_rows: int = 16_384
    row_multiple: int = 128  # of a strip: cuBLAS works in blocks of this many rows
    forward_block: int = 4096  # ids that a kernel holds at once, 16 for each thread
    backward_block: int = 1024  # 8 for each thread


SIZES = Sizes()
_FORWARD_WARPS, _BACKWARD_WARPS = 8, 4
_MOST_IDS_IN_FP32 = 4096  # the rounding of a longer sum would show in an fp32 gradient
_LEAST_DEPTH = 256  # one compiled `rank` then serves up to a million ids


def score(
    hidden: Tensor, weight: Tensor, ids: Tensor, teacher: tuple[Tensor, Tensor] | None, request: Request
) -> RawScores:
    picked, others, others_entropy, divergence, top_ids = _Scores.apply(
        hidden, weight, ids, *(teacher or (None, None)), request
    )
    is_first = ids >= 0
    entropy = _entropy(picked, is_first, others, others_entropy) if request.entropy else None
    return RawScores(ids, is_first, picked, others, entropy, top_ids, divergence)


def top(hidden: Tensor, weight: Tensor, also: Tensor, request: Request) -> RawScores:
    projection = request.projection(hidden, weight)
    ids = torch.cat([also.new_empty(len(also), request.topk), also], dim=1)
    widths = ids.shape[1], kernels.SUMMARY_NOTES.value
    picked, notes = (hidden.new_empty(len(ids), width, dtype=request.dtype) for width in widths)
    for rows, logits, _ in _strips(projection, None, request.vocab_size):
        _rank(logits, ids[rows], request.topk)
        _summarize(logits, ids[rows], picked[rows], notes[rows], 1 / request.temperature)
    picked, others, is_first = picked.div_(request.temperature), notes[:, 0], first_copies(ids)
    entropy = _entropy(picked, is_first, others, notes[:, 1]) if request.entropy else None
    return RawScores(ids, is_first, picked, others, entropy)


def _entropy(picked: Tensor, is_first: Tensor, others: Tensor, others_entropy: Tensor) -> Tensor:
    """That of the picked ids with the others as one symbol, plus the others' own in proportion to their mass."""
    symbols = torch.cat([picked.where(is_first, MASKED), others[:, None]], dim=1)
    log_probs = symbols.clamp(min=MASKED).log_softmax(dim=1)
    probs = log_probs.exp()
    return probs[:, -1] * others_entropy - (probs * log_probs).sum(dim=1)


class _Scores(torch.autograd.Function):
    """The tempered logits at distinct `ids`, the others' log-sum-exp and entropy, any divergence and any top ids."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        ids: Tensor,
        teacher_hidden: Tensor | None,
        teacher_weight: Tensor | None,
        request: Request,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        student, teacher = request.projection(hidden, weight), None
        if teacher_hidden is not None and teacher_weight is not None:
            teacher = TeacherLogits(student, teacher_hidden, teacher_weight, request)
        widths = ids.shape[1], kernels.SUMMARY_NOTES.value, kernels.COMPARISON_NOTES.value
        picked, notes, compared = (hidden.new_empty(len(ids), width, dtype=request.dtype) for width in widths)
        top_ids = ids.new_empty(len(ids), request.topk) if request.topk else None
        if fused.can_take(student) and not (teacher or request.topk):
            fused.summarize(student, request.vocab_size, ids, picked, notes, _budget(student, request.vocab_size, 0))
        else:
            for rows, logits, teacher_logits in _strips(student, teacher, request.vocab_size):
                if teacher_logits is not None:
                    _compare(logits, teacher_logits, compared[rows], 1 / request.temperature, request)
                if top_ids is not None:
                    _rank(logits, top_ids[rows], request.topk)
                # Last, since it masks the ids.
                _summarize(logits, ids[rows], picked[rows], notes[rows], 1 / request.temperature)

        ctx.request = request
        ctx.set_materialize_grads(False)
        # FSDP frees the weight's storage now and refills it before backward, so nothing else may refer to it.
        ctx.save_for_backward(hidden, weight, ids, teacher_hidden, teacher_weight, notes, compared)
        divergence = compared[:, 0].clone() if teacher else None
        return picked.div_(request.temperature), notes[:, 0].clone(), notes[:, 1].clone(), divergence, top_ids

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
        hidden, weight, ids, teacher_hidden, teacher_weight, notes, compared = ctx.saved_tensors
        request: Request = ctx.request
        student, zero = request.projection(hidden, weight), notes.new_zeros(())
        teacher = None if grad_divergence is None else TeacherLogits(student, teacher_hidden, teacher_weight, request)
        form, w = _form(request) if teacher else (kernels.NO_DIVERGENCE.value, 0.0)
        per_row = [zero.expand(len(ids)) if g is None else g for g in (grad_others, grad_entropy, grad_divergence)]
        upstream = torch.stack(per_row, dim=1).div_(request.temperature)
        per_picked = (
            (zero.expand(ids.shape) if grad_picked is None else grad_picked) / request.temperature
        ).contiguous()
        is_fused = fused.can_take(student) and not teacher
        shape = _tile_shape(student, 0 if is_fused else 2 if teacher else 1, request.vocab_size)
        buffers = student.buffer(), student.buffer(), TileBuffer(student.hidden.dtype, student.device)

        def gradient_at(rows: slice, columns: slice) -> Tensor:
            ours, theirs, grad = buffers
            tile = _padded(grad, rows, columns, shape.columns)
            if is_fused:
                of_rows = ids[rows], per_picked[rows], upstream[rows], notes[rows]
                fused.differentiate(student, rows, columns, tile, of_rows)
                return tile
            logits = teacher_logits = student.logits(rows, columns, _padded(ours, rows, columns, shape.columns))
            if teacher:
                teacher_logits = teacher.logits(rows, columns, _padded(theirs, rows, columns, shape.columns))
            _launch(
                kernels.differentiate,
                *(logits, teacher_logits, tile, tile.stride(0), columns.start, tile.shape[1]),
                *(ids[rows], per_picked[rows], ids.shape[1], upstream[rows], notes[rows], compared[rows]),
                *(1 / request.temperature, w),
                FORM=form,
                BLOCK=SIZES.backward_block,
                num_warps=_BACKWARD_WARPS,
            )
            return tile

        gradients = student.gradients(gradient_at, shape, request.vocab_size, *ctx.needs_input_grad[:2])
        return *gradients, None, None, None, None


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _padded(buffer: TileBuffer, rows: slice, columns: slice, stride: int) -> Tensor:
    return buffer.shaped(rows.stop - rows.start, stride)[:, : columns.stop - columns.start]


def _budget(student: Projection, vocab_size: int, taken: int) -> int:
    quarter = len(student.hidden) * vocab_size * student.dtype.itemsize // 4
    return min(max(SIZES.least_budget, SIZES.budget - taken), max(SIZES.small_budget, quarter))


def _strips(
    student: Projection, teacher: TeacherLogits | None, vocab_size: int
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Both models' whole rows, for as many positions at a time as the budget holds."""
    stride, columns = _rounded_up(vocab_size, SIZES.forward_block), slice(0, vocab_size)
    count = max(1, _budget(student, vocab_size, 0) // (stride * student.dtype.itemsize * (2 if teacher else 1)))
    ours, theirs = student.buffer(), student.buffer()
    for rows in spans(len(student.hidden), count - count % SIZES.row_multiple or count):
        logits = student.logits(rows, columns, _padded(ours, rows, columns, stride))
        yield rows, logits, teacher.logits(rows, columns, _padded(theirs, rows, columns, stride)) if teacher else None


def _tile_shape(student: Projection, tiles_of_logits: int, vocab_size: int) -> TileShape:
    count, width = student.hidden.shape
    rows, wide, block = max(1, min(count, SIZES.tile_rows)), student.dtype.itemsize, SIZES.backward_block
    budget = _budget(student, vocab_size, count * width * wide)
    # An id takes a column of each tile, and perhaps a row of an upcast weight and of its gradient's fp32 sum.
    per_id = rows * (wide * tiles_of_logits + student.hidden.itemsize) + 2 * width * wide
    most = vocab_size if student.hidden.itemsize < wide else min(vocab_size, _MOST_IDS_IN_FP32)
    return TileShape(rows, min(max(1, budget // per_id // block) * block, _rounded_up(most, block)))


def _form(request: Request) -> tuple[int, float]:
    blend = request.blend
    return (kernels.JENSEN_SHANNON if blend.to_mixture else kernels.MIXED_KL).value, float(blend.weight)


def _launch(kernel: Any, logits: Tensor, *arguments: Any, **options: int) -> None:
    with torch.cuda.device_of(logits):  # Triton launches on the current device, whatever the tensors' is
        kernel[(len(logits),)](logits, *arguments, **options)


def _forward_options() -> dict[str, int]:
    return {"BLOCK": SIZES.forward_block, "num_warps": _FORWARD_WARPS}


def _rank(logits: Tensor, top_ids: Tensor, k: int) -> None:
    stride, width = logits.stride(0), logits.shape[1]
    depth = max(_LEAST_DEPTH, 2 ** math.ceil(math.log2(width / SIZES.forward_block)))
    _launch(kernels.rank, logits, stride, width, top_ids, top_ids.shape[1], k, DEPTH=depth, **_forward_options())


def _summarize(logits: Tensor, ids: Tensor, picked: Tensor, notes: Tensor, scale: float) -> None:
    stride, width = logits.stride(0), logits.shape[1]
    _launch(kernels.summarize, logits, stride, width, ids, picked, ids.shape[1], notes, scale, **_forward_options())


def _compare(logits: Tensor, teacher_logits: Tensor, notes: Tensor, scale: float, request: Request) -> None:
    stride, width, (form, w) = logits.stride(0), logits.shape[1], _form(request)
    _launch(kernels.compare, logits, teacher_logits, stride, width, notes, scale, w, FORM=form, **_forward_options())
