"""The Triton kernels. Each program takes one row of fp32 logits that a matrix product has just made.

A row's stride is a multiple of the block, so whole blocks are read without a mask, and whatever lies past `width` is
ignored. No size is part of a kernel's signature, so nothing compiles twice. Loops are `while` loops because the
interpreter of Triton 3.6 takes only a constant as the bound of a `for`.

q is the student, p the teacher and w the reverse weight. `scale` is 1 / temperature. Logits are taken relative to
their peak before anything else, which keeps the rounding of a large logit out of its probability.
"""

import math

import triton
import triton.language as tl

from verl_opd.core.heads.tiles import MASKED

_MASKED = tl.constexpr(MASKED)
IDS_AT_ONCE = tl.constexpr(128)
# The numbers that `summarize` and `compare` leave for each row.
SUMMARY_NOTES, COMPARISON_NOTES = tl.constexpr(5), tl.constexpr(6)
# The forms of a divergence over the full vocabulary.
NO_DIVERGENCE, MIXED_KL, JENSEN_SHANNON = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _floored(logits, is_used):
    """-inf becomes MASKED, whose product with its probability is 0. NaN stays, which `tl.maximum` would drop."""
    return tl.where(is_used, tl.where(logits < _MASKED, _MASKED, logits), _MASKED)


@triton.jit
def _block_at(row, start, width, BLOCK: tl.constexpr):
    columns = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
    return _floored(tl.load(row + columns), columns < width)


@triton.jit
def ids_at(ids, start, count):
    slots = start + tl.arange(0, IDS_AT_ONCE)
    return slots, tl.load(ids + slots, mask=slots < count, other=-1)


@triton.jit
def _empty_softmax():
    """The peak, the mass below it, and a weighted sum. This peak gives a row that is wholly masked a mass of 0."""
    return tl.full((), _MASKED / 2, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)


@triton.jit
def _below_peak(peak, logits, scale):
    """The new peak, the tempered logits relative to it, and where the old peak now lies."""
    new_peak = tl.maximum(peak, tl.max(logits))
    return new_peak, (logits - new_peak) * scale, (peak - new_peak) * scale


@triton.jit
def _add_to_softmax(mass, moment, below, drop, quantity):
    decay, weights = tl.exp(drop), tl.exp(below)
    return mass * decay + tl.sum(weights), moment * decay + tl.sum(weights * quantity)


@triton.jit
def store_summary(notes, peak, mass, moment, scale, mask):
    """Some ids' log-sum-exp and their own entropy, then their peak, log mass and mean logit."""
    log_mass, mean = tl.log(mass), tl.where(mass == 0, 0.0, moment / mass)
    tl.store(notes, peak * scale + log_mass, mask)
    tl.store(notes + 1, tl.where(mass == 0, 0.0, log_mass - mean), mask)
    tl.store(notes + 2, peak, mask)
    tl.store(notes + 3, log_mass, mask)
    tl.store(notes + 4, mean, mask)


@triton.jit
def _over_mixture(log_q, log_p, w):
    """log(q/m) and log(p/m), where m = w p + (1−w) q."""
    larger = tl.maximum(log_q, log_p)
    log_q, log_p = log_q - larger, log_p - larger
    log_m = tl.log(w * tl.exp(log_p) + (1 - w) * tl.exp(log_q))
    return log_q - log_m, log_p - log_m


@triton.jit
def _rankable(logits, is_used):
    """NaN ranks first, as in torch, and unused places last. So the ids are valid whatever the logits are."""
    return tl.where(is_used, tl.where(logits != logits, math.inf, _floored(logits, is_used)), -math.inf)


@triton.jit(do_not_specialize=["top_ids", "top_stride", "width", "k"])
def rank(logits, stride, width, top_ids, top_stride, k, BLOCK: tl.constexpr, DEPTH: tl.constexpr):
    """The ids of the k largest logits, the largest first. `width` is at most BLOCK × DEPTH.

    One sweep keeps a running maximum for each lane, which holds every BLOCK-th id. Then the best lane gives up its
    maximum k times, and only that lane is read again to find its next.
    """
    index = tl.program_id(0).to(tl.int64)
    row, top_ids = logits + index * stride, top_ids + index * top_stride
    lanes, depths = tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    maxima = tl.full((BLOCK,), -math.inf, tl.float32)
    start = 0
    while start < width:
        columns = tl.multiple_of(start, BLOCK) + lanes
        maxima = tl.maximum(maxima, _rankable(tl.load(row + columns), columns < width))
        start += BLOCK

    last_value, last_lane, last_depth = tl.zeros((), tl.float32), -1, -1
    place = 0
    while place < k:
        value = tl.max(maxima)
        lane = tl.min(tl.where(maxima == value, lanes, BLOCK))
        ids = depths * BLOCK + lane
        values = _rankable(tl.load(row + ids, mask=ids < width), ids < width)
        # A lane's equal values leave one after another, in the order of their depth.
        taken_depth = tl.where((value == last_value) & (lane == last_lane), last_depth, -1)
        depth = tl.min(tl.where((values == value) & (depths > taken_depth), depths, DEPTH))
        tl.store(top_ids + place, depth * BLOCK + lane)
        is_left = (values < value) | ((values == value) & (depths > depth))
        maxima = tl.where(lanes == lane, tl.max(tl.where(is_left, values, -math.inf)), maxima)
        last_value, last_lane, last_depth = value, lane, depth
        place += 1


@triton.jit(do_not_specialize=["width", "ids", "picked", "count", "notes"])
def summarize(logits, stride, width, ids, picked, count, notes, scale, BLOCK: tl.constexpr):
    """Copies the logits at `count` ids to `picked`, and masks them. An id past the vocabulary picks NaN.

    `notes` gets the summary of the other ids.
    """
    index = tl.program_id(0).to(tl.int64)
    row, notes = logits + index * stride, notes + index * SUMMARY_NOTES
    ids, picked = ids + index * count, picked + index * count
    start = 0
    while start < count:
        slots, columns = ids_at(ids, start, count)
        values = tl.load(row + columns, mask=(columns >= 0) & (columns < width), other=0.0)
        tl.store(picked + slots, tl.where(columns < width, values, math.nan), mask=slots < count)
        start += IDS_AT_ONCE
    tl.debug_barrier()  # another thread may hold a repeat of the same id
    start = 0
    while start < count:
        slots, columns = ids_at(ids, start, count)
        tl.store(row + columns, _MASKED, mask=(columns >= 0) & (columns < width))
        start += IDS_AT_ONCE
    tl.debug_barrier()

    peak, mass, moment = _empty_softmax()
    start = 0
    while start < width:
        peak, below, drop = _below_peak(peak, _block_at(row, start, width, BLOCK), scale)
        mass, moment = _add_to_softmax(mass, moment + mass * drop, below, drop, below)
        start += BLOCK
    store_summary(notes, peak, mass, moment, scale, None)


@triton.jit(do_not_specialize=["width", "notes"])
def compare(logits, teacher_logits, stride, width, notes, scale, w, FORM: tl.constexpr, BLOCK: tl.constexpr):
    """`notes` gets the divergence, the mean under q that its gradient subtracts, and each side's peak and log mass."""
    index = tl.program_id(0).to(tl.int64)
    row, teacher_row, notes = logits + index * stride, teacher_logits + index * stride, notes + index * COMPARISON_NOTES
    q_peak, q_mass, q_moment = _empty_softmax()
    p_peak, p_mass, p_moment = _empty_softmax()
    start = 0
    while start < width:
        ours, theirs = _block_at(row, start, width, BLOCK), _block_at(teacher_row, start, width, BLOCK)
        q_peak, q_below, q_drop = _below_peak(q_peak, ours, scale)
        p_peak, p_below, p_drop = _below_peak(p_peak, theirs, scale)
        q_mass, q_moment = _add_to_softmax(q_mass, q_moment, q_below, q_drop, ours - theirs)
        p_mass, p_moment = _add_to_softmax(p_mass, p_moment, p_below, p_drop, ours - theirs)
        start += BLOCK
    q_log_mass, p_log_mass = tl.log(q_mass), tl.log(p_mass)

    if FORM == MIXED_KL:  # each KL is a mean gap between logits plus the gap between normalizers
        mean, peak_gap, mass_gap = q_moment / q_mass, q_peak - p_peak, q_log_mass - p_log_mass
        value = w * ((mean - peak_gap) * scale - mass_gap)
        value += (1 - w) * ((peak_gap - p_moment / p_mass) * scale + mass_gap)
    else:  # the mixture needs both normalizers first
        mean, from_p = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        start = 0
        while start < width:
            log_q = (_block_at(row, start, width, BLOCK) - q_peak) * scale - q_log_mass
            log_p = (_block_at(teacher_row, start, width, BLOCK) - p_peak) * scale - p_log_mass
            q_over_m, p_over_m = _over_mixture(log_q, log_p, w)
            mean += tl.sum(tl.exp(log_q) * q_over_m)
            from_p += tl.sum(tl.exp(log_p) * p_over_m)
            start += BLOCK
        value = w * from_p + (1 - w) * mean
    tl.store(notes, value)
    tl.store(notes + 1, mean)
    tl.store(notes + 2, q_peak)
    tl.store(notes + 3, q_log_mass)
    tl.store(notes + 4, p_peak)
    tl.store(notes + 5, p_log_mass)


@triton.jit
def _divergence_slope(ours, theirs, notes, scale, w, FORM: tl.constexpr):
    """The gradient of the divergence at the tempered logits, given the `notes` of `compare`."""
    log_q = (ours - tl.load(notes + 2)) * scale - tl.load(notes + 3)
    log_p = (theirs - tl.load(notes + 4)) * scale - tl.load(notes + 5)
    q, mean = tl.exp(log_q), tl.load(notes + 1)
    if FORM == MIXED_KL:
        slope = w * q * (ours - theirs - mean) * scale + (1 - w) * (q - tl.exp(log_p))
    else:
        q_over_m, _ = _over_mixture(log_q, log_p, w)
        slope = (1 - w) * q * (q_over_m - mean)
    return slope


@triton.jit(do_not_specialize=["first_id", "width", "ids", "per_picked", "count", "upstream", "notes", "compared"])
def differentiate(
    logits,
    teacher_logits,
    grad,
    stride,
    first_id,
    width,
    ids,
    per_picked,
    count,
    upstream,
    notes,
    compared,
    scale,
    w,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes the gradient at a tile of logits to `grad`. A row's `ids` must be distinct.

    `notes` and `compared` are from `summarize` and `compare`. `upstream` has the gradients of the other ids' log
    mass, of their entropy and of the divergence. Like `per_picked`, they are already divided by the temperature.
    """
    index = tl.program_id(0).to(tl.int64)
    row, teacher_row, grad = logits + index * stride, teacher_logits + index * stride, grad + index * stride
    ids, per_picked = ids + index * count, per_picked + index * count
    upstream, notes, compared = upstream + index * 3, notes + index * SUMMARY_NOTES, compared + index * COMPARISON_NOTES
    per_mass, per_entropy, per_divergence = tl.load(upstream), tl.load(upstream + 1), tl.load(upstream + 2)
    peak, log_mass, mean = tl.load(notes + 2), tl.load(notes + 3), tl.load(notes + 4)
    start = 0
    while start < width:
        ours = _block_at(row, start, width, BLOCK)
        below = (ours - peak) * scale
        share = tl.where(ours == _MASKED, 0.0, tl.exp(below - log_mass))
        total = share * per_mass + share * (mean - below) * per_entropy
        if FORM != NO_DIVERGENCE:
            theirs = _block_at(teacher_row, start, width, BLOCK)
            total += per_divergence * _divergence_slope(ours, theirs, compared, scale, w, FORM)
        tl.store(grad + tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK), total)
        start += BLOCK

    tl.debug_barrier()  # the picked ids are not among the others, so their cells are written again
    start = 0
    while start < count:
        slots, columns = ids_at(ids, start, count)
        columns -= first_id
        is_here = (columns >= 0) & (columns < width)
        at_ids = tl.load(per_picked + slots, mask=is_here, other=0.0)
        if FORM != NO_DIVERGENCE:
            our_ids = _floored(tl.load(row + columns, mask=is_here), is_here)
            their_ids = _floored(tl.load(teacher_row + columns, mask=is_here), is_here)
            at_ids += per_divergence * _divergence_slope(our_ids, their_ids, compared, scale, w, FORM)
        tl.store(grad + columns, at_ids, mask=is_here)
        start += IDS_AT_ONCE
