"""The fields that a function can ask for by naming them as parameters."""

from dataclasses import dataclass
from typing import Any

import torch

from verl_opd.core.divergences import kl
from verl_opd.objectives.needs import Input


@dataclass(frozen=True)
class Field:
    needs: tuple[Input, ...] = ()
    has_gradient: bool = False
    follows_the_token: bool = False  # whether it changes with the token that was sampled at that position


FIELDS = {
    "log_prob": Field(has_gradient=True, follows_the_token=True),
    "old_log_prob": Field((Input.OLD_LOG_PROBS,), follows_the_token=True),
    "teacher_log_prob": Field((Input.TEACHER_SCORES,), follows_the_token=True),
    "ref_log_prob": Field((Input.REFERENCE,), follows_the_token=True),
    "student_dist": Field((Input.TEACHER_SCORES, Input.STUDENT_TOP_K), has_gradient=True),
    "teacher_dist": Field((Input.TEACHER_SCORES,)),
    "divergence": Field((Input.TEACHER_SCORES, Input.DIRECT_LOSS), has_gradient=True),
    "entropy": Field(has_gradient=True),
    "teacher_entropy": Field((Input.TEACHER_SCORES, Input.TEACHER_ENTROPY)),
    "reward_advantage": Field((Input.REWARDS,), follows_the_token=True),
    "advantage": Field((Input.ADVANTAGE,), follows_the_token=True),
    "mask": Field(),
    "tokens": Field(follows_the_token=True),
    "on_policy": Field(),
    "progress": Field(),
}


def made_up_fields(symbols: int, vocab_size: int, progress: float) -> dict[str, Any]:
    """Every field, for three rows of seven tokens. The second row has five, with a masked one among them."""
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0, 0], [1, 1, 0, 0, 0, 0, 0]]).bool()
    generator = torch.Generator().manual_seed(0)
    student, teacher = (2 * torch.randn(2, *mask.shape, symbols, generator=generator)).log_softmax(dim=-1)
    log_q, log_p, log_r = -3 * torch.rand(3, *mask.shape, generator=generator)
    rewards = torch.tensor([[1.0], [-0.7], [0.2]]).expand(mask.shape)
    per_token = {
        "log_prob": log_q,
        "old_log_prob": log_q,
        "teacher_log_prob": log_p,
        "ref_log_prob": log_r,
        "student_dist": student,
        "teacher_dist": teacher,
        "divergence": kl(student, teacher),
        "entropy": -(student.exp() * student).sum(dim=-1),
        "teacher_entropy": -(teacher.exp() * teacher).sum(dim=-1),
        "reward_advantage": rewards,
        "advantage": rewards + log_p - log_q,
        "tokens": torch.randint(vocab_size, mask.shape, generator=generator),
    }
    fields = {
        name: zero_outside(mask, values).requires_grad_(FIELDS[name].has_gradient) for name, values in per_token.items()
    }
    return fields | {"mask": mask, "on_policy": torch.ones(len(mask), dtype=torch.bool), "progress": progress}


def zero_outside(mask: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` may have more dimensions than `mask`."""
    return values.masked_fill(~mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim())), 0)
