"""Divergences between a student and a teacher at one position."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from verl_opd.core.log_probs import ABSENT, at_least_fp32, bound_impossible, log_remaining_mass

# From the student's and the teacher's whole distributions, as log-probs [..., symbols], to a value [...].
Divergence = Callable[[Tensor, Tensor], Tensor]
TAILS = ("bucket", "renormalize")


def kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(dim=-1)


def log_mixture(first: Tensor, second: Tensor, share_of_first: float) -> Tensor:
    if share_of_first in (0, 1):
        return first if share_of_first else second
    return torch.logaddexp(first + math.log(share_of_first), second + math.log1p(-share_of_first))


def require_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name}={value} must lie between 0 and 1.")


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(q‖p), as in MiniLLM (Gu et al., arXiv:2306.08543)."""
    return kl(student, teacher)


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(p‖q), the loss of classical distillation (Hinton et al., arXiv:1503.02531)."""
    return kl(teacher, student)


def mixed_kl(student: Tensor, teacher: Tensor, *, reverse_weight: float = 0.5) -> Tensor:
    """w·KL(q‖p) + (1−w)·KL(p‖q), as in NeMo-RL."""
    require_share("reverse_weight", reverse_weight)
    return reverse_weight * kl(student, teacher) + (1 - reverse_weight) * kl(teacher, student)


def jsd(student: Tensor, teacher: Tensor, *, reverse_weight: float = 0.5) -> Tensor:
    """The generalized Jensen-Shannon divergence of GKD (Agarwal et al., arXiv:2306.13649)."""
    require_share("reverse_weight", reverse_weight)
    if reverse_weight in (0, 1):
        # The formula tends to 0 at both ends; TRL and ms-swift define the ends as the two KLs.
        return mixed_kl(student, teacher, reverse_weight=reverse_weight)
    mixture = log_mixture(teacher, student, reverse_weight)
    return reverse_weight * kl(teacher, mixture) + (1 - reverse_weight) * kl(student, mixture)


DIVERGENCES: dict[str, Callable[..., Tensor]] = {
    "reverse_kl": reverse_kl,
    "forward_kl": forward_kl,
    "mixed_kl": mixed_kl,
    "jsd": jsd,
}


@dataclass(frozen=True)
class KlBlend:
    """The form that the four divergences above share, and whose gradient the heads have derived by hand."""

    weight: float  # 0 is forward KL and 1 is reverse KL
    to_mixture: bool


def as_kl_blend(function: Divergence) -> KlBlend | None:
    """None for any other function."""
    plain, options = (function.func, function.keywords) if isinstance(function, partial) else (function, {})
    if plain is reverse_kl or plain is forward_kl:
        return KlBlend(float(plain is reverse_kl), to_mixture=False)
    if plain is mixed_kl or plain is jsd:
        weight = options.get("reverse_weight", 0.5)
        return KlBlend(weight, to_mixture=plain is jsd and 0 < weight < 1)
    return None


def named_divergence(kind: str, reverse_weight: float = 0.5) -> Divergence:
    if kind not in DIVERGENCES:
        raise ValueError(f"kind={kind!r} is unknown. Choose from {', '.join(DIVERGENCES)}.")
    require_share("reverse_weight", reverse_weight)
    function = DIVERGENCES[kind]
    return partial(function, reverse_weight=reverse_weight) if function in (mixed_kl, jsd) else function


def on_support(function: Divergence, student_log_probs: Tensor, teacher_log_probs: Tensor, tail: str) -> Tensor:
    """Makes whole distributions of two sets of log-probs [..., K], and compares them."""
    student = at_least_fp32(student_log_probs).clamp(min=ABSENT)
    teacher = bound_impossible(at_least_fp32(teacher_log_probs.detach()))
    if tail == "bucket":
        student, teacher = (torch.cat([side, log_remaining_mass(side)[..., None]], -1) for side in (student, teacher))
    # With the bucket this only removes rounding error, which could otherwise make the value negative.
    return function(student.log_softmax(dim=-1), teacher.log_softmax(dim=-1))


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
    function = named_divergence(kind, reverse_weight)
    if tail not in TAILS:
        raise ValueError(f"tail={tail!r} is unknown. Choose from {', '.join(TAILS)}.")
    if student_log_probs.shape != teacher_log_probs.shape or student_log_probs.shape[-1:] in ((), (0,)):
        raise ValueError(
            "Student and teacher log-probs must have one shape [..., K] with K >= 1, "
            f"but they are {list(student_log_probs.shape)} and {list(teacher_log_probs.shape)}."
        )
    return on_support(function, student_log_probs, teacher_log_probs, tail)
