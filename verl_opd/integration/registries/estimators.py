"""The advantage estimators `opd`, `opd_grpo` and `dr_grpo`, in the form of verl's registry."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from verl_opd.core import teacher_advantage


def register(core_algos: ModuleType) -> None:
    for estimator in (opd, opd_grpo, dr_grpo):
        core_algos.register_adv_est(estimator.__name__)(estimator)


def opd(
    token_level_rewards: Tensor,
    response_mask: Tensor,
    config: Any = None,
    teacher_log_probs: Tensor | None = None,
    old_log_probs: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The teacher term alone. `config.teacher_advantage` holds its `coef`, `discount` and `clip`."""
    if teacher_log_probs is None or old_log_probs is None:
        raise ValueError(
            "The estimators opd and opd_grpo need teacher_log_probs and old_log_probs, which verl's own trainer does "
            "not pass. Launch with algorithm=opd_pg or algorithm=opd_grpo."
        )
    term = (config or {}).get("teacher_advantage") or {}
    options = {name: term[name] for name in ("coef", "discount", "clip") if name in term}
    advantages = teacher_advantage(teacher_log_probs, old_log_probs, response_mask, **options)
    return advantages, advantages


def opd_grpo(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, config: Any = None, **log_probs: Any
) -> tuple[Tensor, Tensor]:
    """The teacher term is added after the group is normalized, so a group of equal rewards still learns."""
    advantages = grpo(token_level_rewards, response_mask, index, config)[0]
    advantages = advantages + opd(token_level_rewards, response_mask, config, **log_probs)[0]
    return advantages, advantages


def grpo(token_level_rewards: Tensor, response_mask: Tensor, index: Any, config: Any = None) -> tuple[Tensor, Tensor]:
    from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

    by_deviation = (config or {}).get("norm_adv_by_std_in_grpo", True)
    return compute_grpo_outcome_advantage(
        token_level_rewards, response_mask, index, norm_adv_by_std_in_grpo=by_deviation
    )


def dr_grpo(token_level_rewards: Tensor, response_mask: Tensor, index: Any, **_: Any) -> tuple[Tensor, Tensor]:
    """Reward minus the group's mean (Liu et al., arXiv:2503.20783)."""
    rewards = token_level_rewards.sum(dim=-1)
    numbers: dict[Any, int] = {}
    groups = torch.tensor([numbers.setdefault(group, len(numbers)) for group in index], device=rewards.device)
    means = rewards.new_zeros(len(numbers)).scatter_reduce(0, groups, rewards, "mean", include_self=False)
    advantages = (rewards - means[groups])[:, None] * response_mask
    return advantages, advantages
