"""The forward walks over the tiles of a linear head: a block of positions at a time, across the vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from verl_opd.core.heads.projection import Projection, Request
from verl_opd.core.heads.tile_divergences import TiledDivergence
from verl_opd.core.heads.tile_reductions import RunningSoftmax, RunningTop, RunningTopAndRest
from verl_opd.core.heads.tiles import (
    LOG2_E,
    MASKED,
    IdsByTile,
    KeptLogits,
    TileShape,
    copy_cells,
    first_copies,
    spans,
    tile_sizes,
)


@dataclass(frozen=True)
class Summary:
    """What is left of the logits. Fields that were not asked for hold zeros."""

    picked: Tensor  # [T, K], the raw logits at the ids
    log2_others: Tensor  # [T], the log of the mass of all other ids, before normalizing
    entropy: Tensor  # [T]
    softmax_notes: Tensor  # [T, 2]: the same of all ids, and the mean of the log2-probs that it gives
    divergence: Tensor  # [T]
    divergence_notes: Tensor  # [T, 3]
    top_ids: Tensor  # [T, topk]


def _tile_shape(request: Request, device: torch.device, holds_strips: bool, free_bytes: int) -> TileShape:
    sizes = tile_sizes(device)
    shape = sizes.ranking if request.topk else sizes.plain
    if not holds_strips:
        return shape
    rows = min(shape.rows, max(sizes.strip_rows, free_bytes // (2 * request.vocab_size * request.dtype.itemsize)))
    # With fewer rows, tiles grow wider, so that the cost of launching each operation stays small.
    return TileShape(rows, max(shape.columns, sizes.plain.rows // (2 * rows) * sizes.plain.columns))


def summarize(
    student: Projection,
    ids: Tensor,
    divergence: TiledDivergence | None,
    request: Request,
    free_bytes: int,
    kept: KeptLogits | None,
) -> Summary:
    """Reduces the logits to a few numbers a position. It may hold `free_bytes` of whole rows if that saves time."""
    count = len(ids)
    holds_strips = divergence is not None and divergence.holds_strips
    shape = _tile_shape(request, student.device, holds_strips, free_bytes)
    ids_by_tile = IdsByTile(ids, request.vocab_size, shape)
    softmax_scratch, top_scratch = student.buffer(), student.buffer()
    zeros = torch.zeros(0, dtype=request.dtype, device=student.device).new_zeros
    top_ids = ids.new_zeros(count, request.topk)
    summary = Summary(
        zeros(ids.shape), zeros(count), zeros(count), zeros(count, 2), zeros(count), zeros(count, 3), top_ids
    )
    picked_quantity = zeros(ids.shape if divergence else 0)

    for rows in spans(count, shape.rows):
        softmax = RunningSoftmax(student.scale, softmax_scratch, request.entropy)
        top = RunningTop(request.topk, rows.stop - rows.start, shape.columns, top_scratch) if request.topk else None
        for columns in spans(request.vocab_size, shape.columns):
            logits, quantity = divergence.add(rows, columns) if divergence else (student.logits(rows, columns), None)
            if kept:
                kept.keep(logits, rows, columns)
            if top:
                top.add(logits, columns.start)
            slots, cells = ids_by_tile.within(rows, columns)
            copy_cells(logits, cells, summary.picked, slots)
            if quantity is not None:
                copy_cells(quantity, cells, picked_quantity, slots)
            # Summing the other ids apart from the picked keeps their mass exact, however small it is.
            logits.view(-1).index_fill_(0, cells, MASKED)
            softmax.add(logits, quantity, overwrite=not holds_strips)
            if holds_strips:
                logits.view(-1).index_copy_(0, cells, summary.picked.view(-1).index_select(0, slots))

        summary.log2_others[rows] = softmax.log2_mass()
        if ids.shape[1] and (request.entropy or divergence):
            # The picked ids join as one more tile, which makes the softmax whole.
            logits = summary.picked[rows].masked_fill(ids[rows] < 0, MASKED)
            softmax.add(logits, None if quantity is None else picked_quantity[rows], overwrite=True)
        if request.entropy:
            bits = softmax.entropy()
            summary.entropy[rows] = (bits / LOG2_E).clamp_(min=0)
            summary.softmax_notes[rows] = torch.stack([softmax.log2_mass(), softmax.log2_total() - bits], dim=1)
        if divergence:
            summary.divergence[rows], summary.divergence_notes[rows] = divergence.finish(softmax)
        if top:
            top_ids[rows] = top.ids()
    return summary


def find_top(head: Projection, also: Tensor, request: Request) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The top ids followed by `also`, their tempered logits, the log-sum-exp of the others [T], and any entropy."""
    count, k = len(also), request.topk
    shape = tile_sizes(head.device).ranking
    ids_by_tile = IdsByTile(also, request.vocab_size, shape)
    scratch, softmax_scratch = head.buffer(), head.buffer()
    picked = torch.zeros_like(also, dtype=request.dtype)
    top_ids, top_logits, others = also.new_empty(count, k), picked.new_empty(count, k), picked.new_empty(count)
    entropy = picked.new_empty(count) if request.entropy else None
    for rows in spans(count, shape.rows):
        top = RunningTopAndRest(k, rows.stop - rows.start, shape.columns, scratch, request.temperature)
        softmax = RunningSoftmax(head.scale, softmax_scratch, entropy=True)
        for columns in spans(request.vocab_size, shape.columns):
            logits = head.logits(rows, columns)
            if entropy is not None:
                softmax.add(logits)
            slots, cells = ids_by_tile.within(rows, columns)
            copy_cells(logits, cells, picked, slots)
            logits.view(-1).index_fill_(0, cells, MASKED)
            top.add(logits, columns.start)
        distinct = picked[rows].masked_fill(~first_copies(also[rows]), MASKED)
        top_ids[rows], top_logits[rows], others[rows] = top.finish(also[rows], distinct)
        if entropy is not None:
            entropy[rows] = (softmax.entropy() / LOG2_E).clamp_(min=0)
    tempered = torch.cat([top_logits, picked], dim=1).div_(request.temperature)
    return torch.cat([top_ids, also], dim=1), tempered, others, entropy
