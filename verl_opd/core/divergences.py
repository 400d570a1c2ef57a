"""Divergences between a student and a teacher at one position."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from verl_opd.core.log_probs import ABSENT, at_least_fp32, bound_impossible, log_remaining_mass


def _kl(log_first: Tensor, log_second: Tensor) -> Tensor:
    return (log_first.exp() * (log_first - log_second)).sum(dim=-1)


def _reverse_kl(student: Tensor, teacher: Tensor, reverse_weight: float) -> Tensor:
    return _kl(student, teacher)


def _forward_kl(student: Tensor, teacher: Tensor, reverse_weight: float) -> Tensor:
    return _kl(teacher, student)


def _mixed_kl(student: Tensor, teacher: Tensor, reverse_weight: float) -> Tensor:
    return reverse_weight * _kl(student, teacher) + (1 - reverse_weight) * _kl(teacher, student)


def _jsd(student: Tensor, teacher: Tensor, reverse_weight: float) -> Tensor:
    """The generalized Jensen-Shannon divergence of GKD (Agarwal et al., arXiv:2306.13649)."""
    if reverse_weight in (0, 1):
        # The formula tends to 0 at both ends; TRL and ms-swift define the ends as the two KLs.
        return _mixed_kl(student, teacher, reverse_weight)
    mixture = torch.logaddexp(teacher + math.log(reverse_weight), student + math.log1p(-reverse_weight))
    return reverse_weight * _kl(teacher, mixture) + (1 - reverse_weight) * _kl(student, mixture)


# Each takes two whole distributions, as log-probs [..., symbols].
DIVERGENCES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "reverse_kl": _reverse_kl,
    "forward_kl": _forward_kl,
    "mixed_kl": _mixed_kl,
    "jsd": _jsd,
}
TAILS = ("bucket", "renormalize")


def divergence(
    student_log_probs: Tensor,
    teacher_log_probs: Tensor,
    *,
    kind: str,
    tail: str = "bucket",
    reverse_weight: float = 0.5,
) -> Tensor:
    """The divergence at each position, `[..., K] -> [...]`, in fp32 or better. The teacher gets no gradient.

    Args:
        student_log_probs: the student's full-vocabulary log-probs at K distinct ids. K may be the whole vocabulary.
        teacher_log_probs: the teacher's, at the same ids. -inf and -9999 count as -30.
        kind: `reverse_kl`, `forward_kl`, `mixed_kl` or `jsd`.
        tail: `bucket` makes each side's remaining mass one more symbol; `renormalize` rescales both over the K ids.
        reverse_weight: for `mixed_kl` and `jsd`; 0 is forward KL and 1 is reverse KL.
    """
    if kind not in DIVERGENCES:
        raise ValueError(f"kind={kind!r} is unknown. Choose from {', '.join(DIVERGENCES)}.")
    if tail not in TAILS:
        raise ValueError(f"tail={tail!r} is unknown. Choose from {', '.join(TAILS)}.")
    if not 0 <= reverse_weight <= 1:
        raise ValueError(f"reverse_weight={reverse_weight} must lie between 0 (forward) and 1 (reverse).")
    if student_log_probs.shape != teacher_log_probs.shape or student_log_probs.shape[-1:] in ((), (0,)):
        raise ValueError(
            "Student and teacher log-probs must have one shape [..., K] with K >= 1, "
            f"but they are {list(student_log_probs.shape)} and {list(teacher_log_probs.shape)}."
        )
    student = at_least_fp32(student_log_probs).clamp(min=ABSENT)
    teacher = bound_impossible(at_least_fp32(teacher_log_probs.detach()))
    if tail == "bucket":
        student, teacher = (torch.cat([side, log_remaining_mass(side)[..., None]], -1) for side in (student, teacher))
    # With the bucket this only removes rounding error, which could otherwise make the value negative.
    return DIVERGENCES[kind](student.log_softmax(dim=-1), teacher.log_softmax(dim=-1), reverse_weight)
