"""Two steps of `triton_passes` for Hopper GPUs, on which Triton's own products are as fast as cuBLAS's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from verl_opd.core.heads import triton_fused_kernels as kernels
from verl_opd.core.heads.projection import Projection
from verl_opd.core.heads.tiles import spans

_ROWS, _IDS, _TERMS = kernels.ROWS.value, kernels.IDS.value, kernels.TERMS.value
_PRODUCT = {"num_warps": 8, "num_stages": 3}
_ALIGNMENT = 16


def can_take(student: Projection) -> bool:
    layer = student.hidden, student.weight
    return (
        all(each.itemsize == 2 and each.numel() and each.is_contiguous() for each in layer)
        and not any(each.data_ptr() % _ALIGNMENT or each.shape[1] % _ALIGNMENT for each in layer)
        and _hopper_processors(student.device) > 0
    )


@cache
def _hopper_processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return int(card.multi_processor_count) if card.major == 9 else 0


def summarize(student: Projection, vocab_size: int, ids: Tensor, picked: Tensor, notes: Tensor, budget: int) -> None:
    """Fills `picked` and `notes` as the kernel `summarize` does, with `budget` bytes of its own."""
    weight, scale, word = student.weight[:vocab_size], 1 / student.temperature, kernels.WORD.value
    across, count, width = cdiv(vocab_size, _IDS), ids.shape[1], weight.shape[1]
    words = across * _IDS // word
    most = max(1, budget // (4 * (words + 3 * across)) // _ROWS)
    stride = cdiv(len(ids), cdiv(len(ids), most * _ROWS) * _ROWS) * _ROWS  # strips of equal height
    marks, parts = ids.new_empty(words, stride, dtype=torch.int32), notes.new_empty(across, 3, stride)
    for rows in spans(len(ids), stride):
        hidden, positions = student.hidden[rows], rows.stop - rows.start
        marks.zero_()
        marks[vocab_size // word :].fill_(-1)  # the last block's ids beyond the vocabulary
        marks[vocab_size // word : vocab_size // word + 1].fill_(-1 << vocab_size % word)
        if count:
            at_ids = vocab_size, ids[rows], picked[rows], count, marks, stride
            _launch(kernels.pick, positions * cdiv(count, kernels.PICKED_AT_ONCE.value), hidden, weight, width, *at_ids)
        _launch_product(kernels.summarize_blocks, hidden, weight, (), marks, parts, stride, scale)
        programs = cdiv(positions, kernels.ROWS_AT_ONCE.value)
        _launch(kernels.join_blocks, programs, parts, stride, across, notes[rows], positions, scale)


def differentiate(
    student: Projection, rows: slice, columns: slice, tile: Tensor, of_rows: tuple[Tensor, Tensor, Tensor, Tensor]
) -> None:
    """Fills `tile` as the kernel `differentiate` does, from its `ids`, `per_picked`, `upstream` and `notes`."""
    ids, per_picked, upstream, notes = of_rows
    grad, layer = _in_blocks(tile, _ROWS, _IDS), (student.hidden[rows], student.weight[columns])
    _launch_product(kernels.differentiate_blocks, *layer, (grad,), upstream, notes, len(tile), 1 / student.temperature)
    _launch(kernels.place, len(tile), tile, tile.stride(0), columns.start, tile.shape[1], ids, per_picked, ids.shape[1])


def _in_blocks(tensor: Tensor, *block: int) -> Any:
    return TensorDescriptor.from_tensor(tensor, list(block))


def _launch_product(kernel: Any, hidden: Tensor, weight: Tensor, outputs: tuple[Any, ...], *arguments: Any) -> None:
    down, across = cdiv(len(hidden), _ROWS), cdiv(len(weight), _IDS)
    operands = _in_blocks(hidden, _ROWS, _TERMS), _in_blocks(weight, _IDS, _TERMS)
    programs = min(down * across, _hopper_processors(hidden.device))
    _launch(kernel, programs, *operands, *outputs, hidden.shape[1], down, across, *arguments, **_PRODUCT)


def _launch(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    with torch.cuda.device_of(next(each for each in arguments if isinstance(each, Tensor))):
        kernel[(programs,)](*arguments, **options)
