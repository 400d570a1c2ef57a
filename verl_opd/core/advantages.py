"""The teacher's verdict on the sampled tokens, as an advantage."""

import torch
from torch import Tensor

from verl_opd.core.log_probs import at_least_fp32, bound_impossible


@torch.no_grad()
def teacher_advantage(
    teacher_log_probs: Tensor,
    student_log_probs: Tensor,
    mask: Tensor,
    *,
    coef: float = 1.0,
    discount: float = 0.0,
    clip: float | None = None,
) -> Tensor:
    """coef * sum over u >= t of discount^(u - t) * clip(teacher - student at u), `[B, T] -> [B, T]`, with no gradient.

    Masked tokens may hold anything. They add nothing, get 0, and do not count as a step of the discount.
    With `discount=0`, the expected policy gradient is that of the per-token reverse KL.
    """
    if not teacher_log_probs.shape == student_log_probs.shape == mask.shape or mask.dim() != 2:
        shapes = [list(tensor.shape) for tensor in (teacher_log_probs, student_log_probs, mask)]
        raise ValueError(f"Both log-probs and the mask must have one shape [B, T], but they are {shapes}.")
    if not 0 <= discount <= 1:
        raise ValueError(f"discount={discount} must lie between 0 and 1.")
    if clip is not None and not clip > 0:
        raise ValueError(f"clip={clip} must be positive, or None for no clipping.")
    live = mask.bool()
    log_ratio = bound_impossible(at_least_fp32(teacher_log_probs)) - at_least_fp32(student_log_probs)
    if clip is not None:
        log_ratio = log_ratio.clamp(-clip, clip)
    total = log_ratio.masked_fill(~live, 0)
    if discount > 0:
        total = _discounted_suffix_sums(total, torch.full_like(total, discount).masked_fill(~live, 1))
    return (coef * total).masked_fill(~live, 0)


def _discounted_suffix_sums(values: Tensor, decay: Tensor) -> Tensor:
    """Solves total[t] = values[t] + decay[t] * total[t + 1] in log2(T) steps: T runs to tens of thousands."""
    total, decay = values.clone(), decay.clone()
    span = 1
    while span < total.shape[1]:
        total[:, :-span] += decay[:, :-span] * total[:, span:]
        decay[:, :-span] = decay[:, :-span] * decay[:, span:]
        span *= 2
    return total
