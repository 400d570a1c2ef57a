"""The part of the advantage that comes from rewards. The loss adds the teacher's part, where the student's is known."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, kl_penalty

from verl_opd.config.spec import CORRECTION_KEYS, RunSpec
from verl_opd.errors import UserError
from verl_opd.integration.batch import batch_layout, sampler_mismatch
from verl_opd.integration.batch.ragged import RaggedRows
from verl_opd.integration.registries.estimators import grpo

try:
    from verl.trainer.ppo.ray_trainer import compute_advantage
except ImportError:  # a later verl has no such module
    from verl.trainer.ppo.trainer_utils import compute_advantage

_TOKEN_FIELDS = ["response_mask", "rm_scores", "rollout_log_probs", "old_log_probs", "ref_log_prob", "values"]
INPUT_FIELDS = ["uid", *_TOKEN_FIELDS, batch_layout.GIVEN]
_COMPARED = ("old_log_probs", "rollout_log_probs", "response_mask")
_AS_THE_MASK = ("response_mask", "rollout_is_weights")  # of a given answer. Its other fields are 0
# Estimators that give each episode one number, from the rewards of its group alone.
_PER_EPISODE = ("opd_grpo", "dr_grpo", "grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized")


class _Rollouts:
    """The rows that the student wrote. Each field is [N], at all of their response tokens."""

    def __init__(self, nested: TensorDict, keys: Sequence[str], rows: list[int]) -> None:
        uids, self.keys = nested.get("uid").tolist(), [keys[row] for row in rows]
        self.groups = np.array([uids[row] for row in rows], dtype=object)
        masks = nested["response_mask"].unbind()
        self.tokens = RaggedRows(batch_layout.nested([torch.ones(len(masks[row]), dtype=torch.bool) for row in rows]))
        self.fields: dict[str, Tensor] = {}
        for name in filter(nested.__contains__, _TOKEN_FIELDS):
            column = nested[name].unbind()
            if [len(column[row]) for row in rows] != self.tokens.lengths:
                raise UserError(f"An answer's {name} differ in length from the answer. Correct its agent loop.")
            self.fields[name] = torch.cat([column[row] for row in rows])


def advantage_fields(
    nested: TensorDict, keys: Sequence[str], algorithm: Any, spec: RunSpec, kl_controller: Any
) -> tuple[TensorDict, dict[str, float]]:
    """The fields to store, and metrics. verl's own version needs old log-probs, which we may have skipped."""
    masks, is_given = nested["response_mask"].unbind(), batch_layout.is_given(nested)
    rows, has_given = (~is_given).nonzero()[:, 0].tolist(), bool(is_given.any())
    if has_given and not any(masks[row].any() for row in rows):
        names = ["advantages", "returns", *["token_level_rewards"] * algorithm.use_kl_in_reward]
        zeros = [torch.zeros(len(mask)) for mask in masks]
        return TensorDict({name: batch_layout.nested(zeros) for name in names}, batch_size=len(keys)), {}

    rollouts = _Rollouts(nested, keys, rows)
    # In place of those that verl has logged after the old-log-prob pass, which count the given answers too.
    metrics = _probability_gaps(rollouts, spec) if has_given else {}
    stored, more_metrics = _of_rollouts(rollouts, algorithm, spec, kl_controller)
    fields = {}
    for name, values in stored.items():
        made, of_given = dict(zip(rows, rollouts.tokens.split(values), strict=True)), name in _AS_THE_MASK
        column = [made[row] if row in made else (mask * of_given).to(values) for row, mask in enumerate(masks)]
        fields[name] = batch_layout.nested(column)
    return TensorDict(fields, batch_size=len(keys)), metrics | more_metrics


def _probability_gaps(rollouts: _Rollouts, spec: RunSpec) -> dict[str, float]:
    if not (spec.old_policy_is_recomputed and "rollout_log_probs" in rollouts.fields):
        return {}
    return sampler_mismatch.probability_gaps(*(rollouts.fields[name] for name in _COMPARED))


def _of_rollouts(
    rollouts: _Rollouts, algorithm: Any, spec: RunSpec, kl_controller: Any
) -> tuple[dict[str, Tensor], dict[str, float]]:
    tokens, fields = rollouts.tokens, rollouts.fields
    fields["token_level_scores"] = fields["token_level_rewards"] = fields["rm_scores"]
    stored = ["advantages", "returns"]
    metrics: dict[str, float] = {}
    if algorithm.use_kl_in_reward:
        fields["token_level_rewards"], metrics = _with_kl_penalty(rollouts, algorithm.kl_penalty, kl_controller)
        stored.append("token_level_rewards")
    if spec.old_policy_is_recomputed and "rollout_log_probs" in fields and fields["response_mask"].any():
        settings = {key: algorithm.rollout_correction[key] for key in (*CORRECTION_KEYS, "rollout_is_batch_normalize")}
        trainer, sampler, mask = (fields[name] for name in _COMPARED)
        correction = sampler_mismatch.correction(tokens, trainer, sampler, mask, settings)
        metrics |= correction.metrics
        fields["response_mask"] = correction.mask
        if correction.weights is not None:
            fields["rollout_is_weights"] = correction.weights
        stored += [name for name in _AS_THE_MASK if name in fields]

    rewards = fields["token_level_rewards"]
    if not spec.objective.task_rewards:
        fields["advantages"] = fields["returns"] = torch.zeros_like(rewards)
    elif algorithm.adv_estimator in _PER_EPISODE:
        samples = spec.batching.training_samples
        per_row = _episode_advantages(tokens.row_sums(rewards), rollouts.groups, rollouts.keys, algorithm, samples)
        fields["advantages"] = fields["returns"] = per_row[tokens.rows] * fields["response_mask"]
    else:  # such an estimator may compare any two tokens of the batch, and verl gives it all rows padded
        padded = {name: tokens.whole.pad(values) for name, values in fields.items()}
        data = DataProto.from_dict(padded, {"uid": rollouts.groups})
        data = compute_advantage(data, algorithm.adv_estimator, algorithm.gamma, algorithm.lam, config=algorithm)
        fields = {name: tokens.whole.unpad(data.batch[name]) for name in stored}
    return {name: fields[name] for name in stored}, metrics


def _with_kl_penalty(rollouts: _Rollouts, estimate: str, controller: Any) -> tuple[Tensor, dict[str, float]]:
    """The rewards and metrics of verl's `apply_kl_penalty`, which takes a padded batch."""
    tokens, fields = rollouts.tokens, rollouts.fields
    mask, coef = fields["response_mask"], controller.value
    kl = kl_penalty(fields["old_log_probs"], fields["ref_log_prob"], estimate) * mask
    mean = float((tokens.row_sums(kl.masked_fill(mask == 0, 0)) / tokens.row_sums(mask).clamp(min=1)).mean())
    controller.update(current_kl=mean, n_steps=len(rollouts.keys))
    return fields["rm_scores"] - coef * kl, {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": coef}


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
