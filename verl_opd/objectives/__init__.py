"""The built-in objectives. Each is a plain function of tensors, like a user's own, and a config selects it by name.

p is the teacher, q the student, r the reference, y the answer's token, and d = log p(y) − log q(y).
To add one, write it here and list it in `__all__`.
"""

import torch
from torch import Tensor

from verl_opd.core.divergences import forward_kl, jsd, kl, log_mixture, mixed_kl, require_share, reverse_kl

__all__ = [
    "adaptive_kl",
    "clipped_forward_kl",
    "exopd",
    "forward_kl",
    "iw_opd",
    "jsd",
    "mixed_kl",
    "reverse_kl",
    "rlsd",
    "sdar",
    "skew_forward_kl",
    "skew_reverse_kl",
    "total_variation",
]


def skew_forward_kl(student: Tensor, teacher: Tensor, *, alpha: float = 0.1) -> Tensor:
    """A divergence: KL(p ‖ alpha·p + (1−alpha)·q), from DistiLLM (Ko et al., arXiv:2402.03898)."""
    require_share("alpha", alpha)
    return kl(teacher, log_mixture(teacher, student, alpha))


def skew_reverse_kl(student: Tensor, teacher: Tensor, *, alpha: float = 0.1) -> Tensor:
    """A divergence: KL(q ‖ (1−alpha)·p + alpha·q), from DistiLLM (Ko et al., arXiv:2402.03898)."""
    require_share("alpha", alpha)
    return kl(student, log_mixture(student, teacher, alpha))


def adaptive_kl(student: Tensor, teacher: Tensor, *, mu: float = 0.5) -> Tensor:
    """A divergence: forward KL for the gap on the teacher's head, and reverse KL for the gap on its tail.

    The tail is the least likely symbols, up to a total p of `mu`. From Wu et al. (arXiv:2404.02657), as in KDFlow.
    """
    require_share("mu", mu)
    with torch.no_grad():
        p, order = teacher.exp().sort(dim=-1)
        gaps = (p - student.exp().gather(-1, order)).abs()
        tail_gap = (gaps * (p.cumsum(dim=-1) <= mu)).sum(dim=-1)
        tail_share = tail_gap / gaps.sum(dim=-1).clamp(min=1e-30)
    return (1 - tail_share) * kl(teacher, student) + tail_share * kl(student, teacher)


def total_variation(student: Tensor, teacher: Tensor) -> Tensor:
    """A divergence: Σ|p − q| / 2, as in KDFlow."""
    return (teacher.exp() - student.exp()).abs().sum(dim=-1) / 2


def clipped_forward_kl(student: Tensor, teacher: Tensor, *, tau: float = 0.05) -> Tensor:
    """Forward KL with each symbol's term capped at `tau` before the sum, so it can be negative. From OPSD."""
    if not tau > 0:
        raise ValueError(f"tau={tau} must be above 0.")
    return (teacher.exp() * (teacher - student)).clamp(max=tau).sum(dim=-1)


def exopd(teacher_log_prob: Tensor, old_log_prob: Tensor, ref_log_prob: Tensor, *, lam: float = 1.25) -> Tensor:
    """An advantage: lam·log(p/r) − log(q/r) at y. Above 1, the student aims past its teacher. From G-OPD."""
    return lam * (teacher_log_prob - ref_log_prob) - (old_log_prob - ref_log_prob)


def rlsd(
    reward_advantage: Tensor, teacher_log_prob: Tensor, old_log_prob: Tensor, *, lam: float = 0.5, eps: float = 0.2
) -> Tensor:
    """An advantage: the reward gives the sign, and the teacher scales it by up to 1 ± lam·eps. RLSD, as in ms-swift."""
    require_share("lam", lam)
    if not eps >= 0:
        raise ValueError(f"eps={eps} must be at least 0.")
    agreement = (reward_advantage.sign() * (teacher_log_prob - old_log_prob)).exp()
    return reward_advantage * (1 - lam + lam * agreement.clamp(1 - eps, 1 + eps))


def iw_opd(teacher_log_prob: Tensor, old_log_prob: Tensor, *, gamma: float = 0.5) -> Tensor:
    """An advantage: d, raised by up to `gamma` where little of the row's |d| has gone before. IW-OPD, as in TRL."""
    d = teacher_log_prob - old_log_prob
    gaps = d.abs()
    share_before = (gaps.cumsum(dim=-1) - gaps) / gaps.sum(dim=-1, keepdim=True).clamp(min=1e-30)
    return d * (1 + gamma * (1 - share_before))


def sdar(teacher_log_prob: Tensor, log_prob: Tensor, *, beta: float = 5.0) -> Tensor:
    """A token loss: d, gated by sigmoid(beta·d). SDAR, as in ms-swift, which adds 0.1 of it to GRPO."""
    d = teacher_log_prob - log_prob
    return (beta * d).sigmoid().detach() * d
