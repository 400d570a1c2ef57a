"""The part of the advantage that comes from rewards. The loss adds the teacher's part, where the student's is known."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
from verl.utils.debug.metrics import calculate_debug_metrics
from verl.workers.utils.padding import response_to_nested

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.registries.estimators import grpo

INPUT_FIELDS = ["uid", "response_mask", "rm_scores", "rollout_log_probs", "old_log_probs", "ref_log_prob", "values"]
INPUT_FIELDS += [batch_layout.GIVEN]
# Estimators that give each episode one number, from the rewards of its group alone.
_PER_EPISODE = ("opd_grpo", "dr_grpo", "grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized")


def advantage_fields(
    nested: TensorDict, keys: Sequence[str], algorithm: Any, spec: RunSpec, kl_controller: Any
) -> tuple[TensorDict, dict[str, float]]:
    """The fields to store, and metrics. verl's own version needs old log-probs, which we may have skipped."""
    whole = DataProto(batch=nested.to_padded_tensor())
    whole.non_tensor_batch["uid"] = np.array(whole.batch.pop("uid").tolist(), dtype=object)
    mask, is_given = whole.batch["response_mask"], batch_layout.is_given(nested)
    if not is_given.any():
        padded, metrics = _of_rollouts(whole, keys, algorithm, spec, kl_controller)
    else:
        names = ["advantages", "returns", *["token_level_rewards"] * algorithm.use_kl_in_reward]
        padded, metrics = {name: torch.zeros(mask.shape) for name in names}, {}
        if mask[own := (~is_given).nonzero()[:, 0]].any():
            rollouts, own_keys = whole.select_idxs(own), [keys[row] for row in own]
            metrics = _sampler_mismatch(rollouts, spec)
            of_own, more_metrics = _of_rollouts(rollouts, own_keys, algorithm, spec, kl_controller)
            metrics |= more_metrics
            of_given = padded | {"response_mask": mask, "rollout_is_weights": mask}
            padded = {name: of_given[name].to(values).index_put((own,), values) for name, values in of_own.items()}
    fields = {name: response_to_nested(values, nested["response_mask"]) for name, values in padded.items()}
    return TensorDict(fields, batch_size=len(keys)), metrics


def _sampler_mismatch(rollouts: DataProto, spec: RunSpec) -> dict[str, float]:
    """In place of those that verl has logged after the old-log-prob pass, which count the given answers too."""
    if not (spec.old_policy_is_recomputed and "rollout_log_probs" in rollouts.batch):
        return {}
    fields = {name: rollouts.batch[name] for name in ("old_log_probs", "rollout_log_probs", "response_mask")}
    return dict(calculate_debug_metrics(DataProto.from_dict(fields | {"responses": fields["response_mask"]})))


def _of_rollouts(
    data: DataProto, keys: Sequence[str], algorithm: Any, spec: RunSpec, kl_controller: Any
) -> tuple[dict[str, Tensor], dict[str, float]]:
    groups = data.non_tensor_batch["uid"]
    data.batch["token_level_scores"] = data.batch["token_level_rewards"] = data.batch["rm_scores"]
    stored, metrics = ["advantages", "returns"], {}
    if algorithm.use_kl_in_reward:
        data, metrics = apply_kl_penalty(data, kl_ctrl=kl_controller, kl_penalty=algorithm.kl_penalty)
        stored.append("token_level_rewards")
    if spec.old_policy_is_recomputed and "rollout_log_probs" in data.batch and data.batch["response_mask"].any():
        data, correction_metrics = compute_rollout_correction_and_add_to_batch(data, algorithm.rollout_correction)
        metrics |= correction_metrics
        stored += [name for name in ("response_mask", "rollout_is_weights") if name in data.batch]

    rewards, mask = data.batch["token_level_rewards"], data.batch["response_mask"]
    if not spec.objective.task_rewards:
        data.batch["advantages"] = data.batch["returns"] = torch.zeros_like(rewards)
    elif algorithm.adv_estimator in _PER_EPISODE:
        per_row = _episode_advantages(rewards.sum(dim=1), groups, keys, algorithm, spec.batching.training_samples)
        data.batch["advantages"] = data.batch["returns"] = per_row[:, None] * mask
    else:
        data = compute_advantage(data, algorithm.adv_estimator, algorithm.gamma, algorithm.lam, config=algorithm)
    return {name: data.batch[name] for name in stored}, metrics


def _episode_advantages(
    rewards: Tensor, groups: np.ndarray, keys: Sequence[str], algorithm: Any, samples: int
) -> Tensor:
    """An episode counts once in its group, however many outputs it has. verl does this only for the name `grpo`."""
    episodes, numbers = zip(*(key.rsplit("_", 1) for key in keys), strict=True)  # keys are <uid>_<episode>_<output>
    last_row = {episodes[row]: row for row in sorted(range(len(keys)), key=lambda row: int(numbers[row]))}
    rows, place = list(last_row.values()), {episode: place for place, episode in enumerate(last_row)}
    name = algorithm.adv_estimator
    estimator = grpo if name == "grpo" else get_adv_estimator_fn(name)  # verl's entry for grpo ignores the config
    # The loss adds the teacher term token by token, through the registered `opd`. Here it is 0.
    agreeing = torch.zeros(len(rows), 1)
    log_probs = {"teacher_log_probs": agreeing, "old_log_probs": agreeing} if name == "opd_grpo" else {}
    advantages, _ = estimator(
        token_level_rewards=rewards[rows, None],
        response_mask=torch.ones(len(rows), 1),
        index=groups[rows],
        config=algorithm,
        **log_probs,
    )
    if samples > 1:  # where all others of a group have failed, verl takes its mean to be 0
        sizes = Counter(groups[rows])
        advantages = advantages * torch.tensor([[sizes[group] > 1] for group in groups[rows]])
    return advantages[[place[episode] for episode in episodes], 0]
