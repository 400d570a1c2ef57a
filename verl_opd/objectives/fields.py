"""The fields that a function can ask for by naming them as parameters."""

from dataclasses import dataclass

import torch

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


def zero_outside(mask: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` may have more dimensions than `mask`."""
    return values.masked_fill(~mask.reshape(*mask.shape, *[1] * (values.dim() - mask.dim())), 0)
