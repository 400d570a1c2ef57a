"""Conventions for log-probs that every part of the maths shares."""

import math

import torch
from torch import Tensor

# The id of an unused slot, and the log-prob that it holds. Finite, so that 0 * ABSENT is 0 and not NaN.
NO_ID = -1
ABSENT = -1e4

# No model gives a log-prob this low: it is -inf, or a server's stand-in for it (vLLM sends -9999).
_IMPOSSIBLE = -1e3
_IMPOSSIBLE_COUNTS_AS = -30.0


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def is_impossible(log_probs: Tensor) -> Tensor:
    return log_probs <= _IMPOSSIBLE


def bound_impossible(teacher_log_probs: Tensor) -> Tensor:
    """Make "the teacher never says this" a large penalty instead of an infinite one. Real values are untouched."""
    return teacher_log_probs.masked_fill(is_impossible(teacher_log_probs), _IMPOSSIBLE_COUNTS_AS)


def log_remaining_mass(log_probs: Tensor) -> Tensor:
    """log(1 - sum(exp(log_probs))) over the last dimension, floored where only rounding error would be left."""
    floor = 8 * torch.finfo(log_probs.dtype).eps
    log_mass = log_probs.logsumexp(dim=-1).clamp(max=math.log1p(-floor))
    return torch.log(-torch.expm1(log_mass))


def merge_columns(log_probs: Tensor, merged_ids: tuple[int, ...]) -> Tensor:
    """Whole rows [T, V] with the ids that count as one symbol taken out, and their sum put last."""
    if not merged_ids:
        return log_probs
    merged = sorted(set(merged_ids))
    edges = zip([-1, *merged], [*merged, log_probs.shape[1]], strict=True)
    others = [log_probs[:, before + 1 : after] for before, after in edges]
    return torch.cat([*others, log_probs[:, merged].logsumexp(dim=1, keepdim=True)], dim=1)
