"""Kernels that make a block of logits on the tensor cores and use it up in registers, so that no logit reaches memory.

`hidden`, `weight` and `grad` are descriptors: beyond a tensor's edge they read zeros and write nothing. One program
stays on each multiprocessor, and fetches a block's operands while it ends the last.
"""

import math

import triton
import triton.language as tl

from verl_opd.core.heads.tiles import LOG2_E, MASKED
from verl_opd.core.heads.triton_kernels import IDS_AT_ONCE, SUMMARY_NOTES, ids_at, store_summary

# The fastest block of those timed on an H100. Three stages of it and a block of the gradient fill the shared memory.
ROWS, IDS, TERMS = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
WORD = tl.constexpr(32)  # ids in a word of `marks`
PICKED_AT_ONCE, ROWS_AT_ONCE = tl.constexpr(8), tl.constexpr(16)
_MASKED, _LOG2_E = tl.constexpr(MASKED), tl.constexpr(LOG2_E)
_VANISHING = tl.constexpr(-1e4)  # its exponential is 0, and its product with that is not NaN
_BAND = tl.constexpr(16)  # blocks of positions whose hidden states stay in the cache while the weight passes by
_TERMS_AT_ONCE, _BLOCKS_AT_ONCE = tl.constexpr(512), tl.constexpr(128)


@triton.jit
def _place_of(number, down, across):
    number = tl.cast(number, tl.int32)  # the interpreter gives a plain int
    band, within = number // (_BAND * across) * _BAND, number % (_BAND * across)
    height = tl.minimum(down - band, _BAND)
    return band + within % height, within // height


@triton.jit
def _logits_of(hidden, weight, first_row, first_id, width):
    logits = tl.zeros((ROWS, IDS), tl.float32)
    for step in range(tl.cdiv(width, TERMS)):
        start = step * TERMS
        logits = tl.dot(hidden.load([first_row, start]), weight.load([first_id, start]).T, logits)
    return logits


@triton.jit
def _bits_below(peak, logits, scale):
    return tl.maximum((logits - peak[:, None]) * (scale * _LOG2_E), _VANISHING, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["vocab_size", "ids", "picked", "count"])
def pick(hidden, weight, width, vocab_size, ids, picked, count, marks, stride):
    """Makes the logits at a row's `ids`, and sets their bits in `marks` [words, stride]. A stray id picks NaN."""
    groups = tl.cdiv(count, PICKED_AT_ONCE)
    index = (tl.program_id(0) // groups).to(tl.int64)
    slots = tl.program_id(0) % groups * PICKED_AT_ONCE + tl.arange(0, PICKED_AT_ONCE)
    columns = tl.load(ids + index * count + slots, mask=slots < count, other=-1)
    is_id = (columns >= 0) & (columns < vocab_size)
    tl.atomic_or(marks + columns // WORD * stride + index, 1 << (columns % WORD).to(tl.int32), is_id, sem="relaxed")
    sums = tl.zeros((PICKED_AT_ONCE, _TERMS_AT_ONCE), tl.float32)
    for start in range(0, width, _TERMS_AT_ONCE):
        terms = start + tl.arange(0, _TERMS_AT_ONCE)[None, :]
        states = tl.load(hidden + index * width + terms, mask=terms < width, other=0.0)
        weights = tl.load(weight + columns[:, None] * width + terms, mask=is_id[:, None] & (terms < width), other=0.0)
        sums += states.to(tl.float32) * weights.to(tl.float32)
    tl.store(picked + index * count + slots, tl.where(columns < vocab_size, tl.sum(sums, 1), math.nan), slots < count)


@triton.jit(do_not_specialize=["down", "across"])
def summarize_blocks(hidden, weight, width, down, across, marks, parts, stride, scale):
    """`parts` [across, 3, stride] gets each block's peak, mass and moment, of the ids that are not in `marks`."""
    ending = tl.program_id(0) - tl.num_programs(0)  # a counter of its own lets the compiler overlap two blocks
    for number in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row_block, id_block = _place_of(number, down, across)
        logits = _logits_of(hidden, weight, row_block * ROWS, id_block * IDS, width)

        ending += tl.num_programs(0)
        row_block, id_block = _place_of(ending, down, across)
        rows, columns = row_block * ROWS + tl.arange(0, ROWS), tl.arange(0, IDS)[None, :]
        words = tl.zeros((ROWS, IDS), tl.int32)
        for word in tl.static_range(IDS // WORD):  # the compiler knows each register's word, and so drops the choice
            of_word = tl.load(marks + (id_block * (IDS // WORD) + word) * stride + rows)
            words = tl.where(columns // WORD == word, of_word[:, None], words)
        logits = tl.where(words & (1 << columns % WORD) != 0, _MASKED, logits)
        peak = tl.maximum(tl.max(logits, 1), _MASKED / 2)
        below = _bits_below(peak, logits, scale)
        weights, part = tl.exp2(below), parts + id_block * 3 * stride + rows
        tl.store(part, peak)
        tl.store(part + stride, tl.sum(weights, 1))
        tl.store(part + 2 * stride, tl.sum(weights * below, 1) / _LOG2_E)


@triton.jit(do_not_specialize=["across", "notes", "positions"])
def join_blocks(parts, stride, across, notes, positions, scale):
    """From the `parts` of `summarize_blocks` to the `notes` of `summarize`."""
    rows = tl.program_id(0) * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    peak = tl.full((ROWS_AT_ONCE,), _MASKED / 2, tl.float32)
    mass, moment = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, across, _BLOCKS_AT_ONCE):
        blocks = start + tl.arange(0, _BLOCKS_AT_ONCE)[:, None]
        part, is_block = parts + blocks * 3 * stride + rows[None, :], blocks < across
        peaks, masses = tl.load(part, is_block, _MASKED / 2), tl.load(part + stride, is_block, 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        drop, drops = (peak - new_peak) * scale, (peaks - new_peak[None, :]) * scale
        moments = tl.load(part + 2 * stride, is_block, 0.0) + masses * drops
        moment = (moment + mass * drop) * tl.exp(drop) + tl.sum(moments * tl.exp(drops), 0)
        peak, mass = new_peak, mass * tl.exp(drop) + tl.sum(masses * tl.exp(drops), 0)
    store_summary(notes + rows * SUMMARY_NOTES, peak, mass, moment, scale, rows < positions)


@triton.jit(do_not_specialize=["down", "across", "upstream", "notes", "positions"])
def differentiate_blocks(hidden, weight, grad, width, down, across, upstream, notes, positions, scale):
    """As `differentiate` with no divergence, but it leaves the cells of the picked ids to `place`."""
    ending = tl.program_id(0) - tl.num_programs(0)
    for number in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row_block, id_block = _place_of(number, down, across)
        logits = _logits_of(hidden, weight, row_block * ROWS, id_block * IDS, width)

        ending += tl.num_programs(0)
        row_block, id_block = _place_of(ending, down, across)
        rows = tl.minimum(row_block * ROWS + tl.arange(0, ROWS), positions - 1)
        noted, per_entropy = notes + rows * SUMMARY_NOTES, tl.load(upstream + rows * 3 + 1)
        peak, log_mass, mean = tl.load(noted + 2), tl.load(noted + 3), tl.load(noted + 4)
        share = tl.where(log_mass == -math.inf, 0.0, tl.exp(-log_mass))  # that of the peak
        at_peak, slope = share * (tl.load(upstream + rows * 3) + mean * per_entropy), share * per_entropy / _LOG2_E
        below = _bits_below(peak, logits, scale)
        total = tl.exp2(below) * (at_peak[:, None] - below * slope[:, None])
        grad.store([row_block * ROWS, id_block * IDS], total.to(grad.dtype))


@triton.jit(do_not_specialize=["first_id", "width", "ids", "per_picked", "count"])
def place(grad, stride, first_id, width, ids, per_picked, count):
    """Writes the gradients of a row's distinct `ids` into their cells of a tile."""
    index = tl.program_id(0).to(tl.int64)
    for start in range(0, count, IDS_AT_ONCE):
        slots, columns = ids_at(ids + index * count, start, count)
        is_here = (columns >= first_id) & (columns < first_id + width)
        values = tl.load(per_picked + index * count + slots, mask=is_here)
        tl.store(grad + index * stride + columns - first_id, values, mask=is_here)
