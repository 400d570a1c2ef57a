"""The training loss of every preset, on one micro-batch. It is the same for every engine."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from verl.trainer.distillation.losses import get_distillation_loss_fn
from verl.trainer.ppo.core_algos import agg_loss, get_adv_estimator_fn, get_policy_loss_fn, kl_penalty
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.utils.metric import AggregationType, Metric

from verl_opd.config.objective import SAMPLED_ESTIMATORS, VERL_LOSS_MODES
from verl_opd.config.spec import RunSpec
from verl_opd.core.divergences import DIVERGENCES
from verl_opd.integration import batch_layout
from verl_opd.integration.batch_layout import ResponseLayout
from verl_opd.integration.worker.diagnostics import Diagnostics
from verl_opd.integration.worker.token_passes import ComparisonPass

_K3_CLAMP = 10  # built into verl's k3


class TrainingLoss(ComparisonPass):
    """policy loss + coef × distillation loss − entropy bonus + reference KL, whichever of them are on."""

    def __init__(
        self,
        spec: RunSpec,
        actor_config: Any,
        loss_config: Any,
        teacher_coef: float = 1.0,
        teacher_heads: dict[int, Tensor] | None = None,
    ) -> None:
        super().__init__(spec, teacher_heads, spec.objective.divergence)
        self.actor_config = actor_config
        self.loss_config = loss_config
        term = spec.objective.teacher_term
        self.teacher_term = term and replace(term, coef=teacher_coef)

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> tuple[Tensor, dict]:
        batch = _MicroBatch(self, model_output, data)
        self.keep_records(batch.layout, batch.outputs)
        objective, actor = self.spec.objective, self.actor_config
        terms = []
        if objective.has_policy_loss:
            terms.append(batch.policy_loss())
        if objective.loss_mode:
            terms.append(objective.loss_coef * batch.distillation_loss())
        if actor.entropy_coeff:
            terms.append(-actor.entropy_coeff * batch.aggregated(batch.outputs["entropy"], "actor/entropy_loss"))
        if actor.use_kl_loss:
            to_reference = kl_penalty(batch.log_probs, batch.masked("ref_log_prob"), actor.kl_loss_type)
            terms.append(actor.kl_loss_coef * batch.aggregated(to_reference, "kl_loss"))
        return torch.stack(terms).sum(), batch.diagnostics.metrics()


class _MicroBatch:
    """The terms of the loss, on tensors [B, R] that are 0 wherever a token does not count."""

    def __init__(self, loss: TrainingLoss, model_output: dict[str, Tensor], data: Any) -> None:
        self._loss, self._spec, self._model_output, self._data = loss, loss.spec, model_output, data
        self.layout = layout = ResponseLayout(data)
        self.outputs = {name: layout.from_sequences(output) for name, output in model_output.items()}
        self._totals = {
            "dp_size": data["dp_size"],
            "batch_num_tokens": max(1, data["batch_num_tokens"]),
            "global_batch_size": max(1, data["global_batch_size"]),
            # verl would take the micro-batch's own width, which changes with the split.
            "loss_scale_factor": loss.actor_config.loss_scale_factor or self._spec.max_response_length,
        }
        self.diagnostics = Diagnostics(layout, self._totals)
        self.diagnostics.describe_student(self.outputs, self._spec.vocabulary)
        if self._spec.teachers:
            self._teacher_log_probs = loss.teacher_log_probs(layout)
            self.diagnostics.describe_comparison(self.outputs, self._teacher_log_probs)

        self._mask = layout.padded("response_mask").bool()
        self._weights = self.masked("rollout_is_weights") if "rollout_is_weights" in data else None
        self._correct_for_sampler()
        self.log_probs = self.outputs["log_probs"].masked_fill(~self._mask, 0)
        # Without the old-log-prob pass the ratio is exactly 1, and its gradient is that of the log-prob.
        self._old_log_probs = self.masked("old_log_probs") if "old_log_probs" in data else self.log_probs.detach()

    def masked(self, field: str) -> Tensor:
        return self.layout.padded(field).masked_fill(~self._mask, 0)

    def aggregated(self, per_token: Tensor, metric: str | None = None) -> Tensor:
        mode = self._loss.actor_config.loss_agg_mode
        total = agg_loss(per_token.masked_fill(~self._mask, 0), self._mask, mode, **self._totals)
        if metric:
            self.diagnostics.add_share_of_total(metric, total)
        return total

    def _correct_for_sampler(self) -> None:
        """Importance weights and rejection, where the trainer had no old log-probs to compute them from."""
        spec, correction = self._spec, self._spec.rollout_correction
        if "rollout_log_probs" not in self._data:
            return
        sampler = self.layout.padded("rollout_log_probs")
        if spec.runs_old_log_prob_pass:
            before_update = self.layout.padded("old_log_probs")
        else:
            before_update = self.outputs["log_probs"].detach()
            if (correction["rollout_is"] or correction["rollout_rs"]) and self._mask.any():
                weights, mask, _ = compute_rollout_correction_and_rejection_mask(
                    before_update, sampler, self._mask.long(), **correction
                )
                self._mask = mask.bool()
                self._weights = None if weights is None else weights.batch["rollout_is_weights"]
        if spec.sequence_error_threshold is not None:
            live = self.layout.live
            error = (before_update - sampler).abs().exp().masked_fill(~live, 0).sum(dim=1) / live.sum(dim=1).clamp(
                min=1
            )
            rejected = error > spec.sequence_error_threshold
            self._mask = self._mask & ~rejected[:, None]
            self.diagnostics.add_row_mean("seq_logprob_error_masked_share", rejected)

    def policy_loss(self) -> Tensor:
        actor, term = self._loss.actor_config, self._loss.teacher_term
        advantages = self.masked("advantages")  # the rewards' part
        if term:
            student = self.outputs["symbol_log_probs"].detach()
            if batch_layout.OLD_SYMBOL_LOG_PROBS in self._data:
                student = self.layout.from_sequences(self._data[batch_layout.OLD_SYMBOL_LOG_PROBS])
            teacher_term, _ = get_adv_estimator_fn("opd")(
                token_level_rewards=None,
                response_mask=self._mask,
                config={"teacher_advantage": vars(term)},
                teacher_log_probs=self._teacher_log_probs,
                old_log_probs=student,
            )
            advantages = advantages + teacher_term
            self.diagnostics.add_token_mean("distillation/teacher_advantage", teacher_term)
            if term.clip is not None:
                self.diagnostics.note_clamped((self._teacher_log_probs - student).abs() > term.clip)
        mode = actor.policy_loss.loss_mode
        totals, scale = self._totals, 1.0
        if mode == "geo_mean":  # verl 0.9.1 averages this one over the micro-batch, whatever the totals
            scale = len(advantages) * totals["dp_size"] / totals["global_batch_size"]
            totals = totals | {"dp_size": 1, "global_batch_size": len(advantages)}
        loss = scale * self._policy_gradient(mode, actor, totals, advantages, "actor/")
        self.diagnostics.add_share_of_total("actor/pg_loss", loss)
        return loss

    def _policy_gradient(self, mode: str, config: Any, totals: dict, advantages: Tensor, metric_prefix: str) -> Tensor:
        config.global_batch_info.update(totals)
        loss, metrics = get_policy_loss_fn(mode)(
            old_log_prob=self._old_log_probs.masked_fill(~self._mask, 0),
            log_prob=self.log_probs,
            advantages=advantages,
            response_mask=self._mask,
            loss_agg_mode=self._loss.actor_config.loss_agg_mode,
            config=config,
            # In bypass mode the ratio is already against the sampler.
            rollout_is_weights=None if self._spec.bypass_mode else self._weights,
        )
        for name, value in metrics.items():
            self.diagnostics.add(metric_prefix + name.removeprefix("actor/"), Metric(AggregationType.MEAN, value))
        return loss

    def distillation_loss(self) -> Tensor:
        objective = self._spec.objective
        per_token = self._per_token_distillation_loss()
        self.diagnostics.add_range("distillation/loss", per_token)
        if objective.loss_mode not in VERL_LOSS_MODES:
            self.diagnostics.add_token_mean("distillation/loss", per_token)
        if objective.loss_max_clamp is not None:
            self.diagnostics.note_clamped(per_token.abs() > objective.loss_max_clamp)
            per_token = per_token.clamp(-objective.loss_max_clamp, objective.loss_max_clamp)
        if objective.loss_as_advantage:
            advantages = -per_token.detach().masked_fill(~self._mask, 0)
            loss = self._policy_gradient("vanilla", self._loss.loss_config, self._totals, advantages, "distillation/")
        else:
            loss = self.aggregated(per_token if self._weights is None else per_token * self._weights)
        if objective.loss_mode in VERL_LOSS_MODES:  # verl's modes log what verl logs
            self.diagnostics.add_share_of_total("distillation/loss", loss)
        return loss

    def _per_token_distillation_loss(self) -> Tensor:
        mode = self._spec.objective.loss_mode
        if mode in DIVERGENCES:
            return get_distillation_loss_fn(mode)(self._loss.actor_config, None, self._model_output, self._data)[0]
        if mode not in SAMPLED_ESTIMATORS:
            return self.outputs["divergence"]
        per_token = kl_penalty(self.outputs["symbol_log_probs"], self._teacher_log_probs, mode)
        self.diagnostics.add_token_mean("distillation/abs_loss", per_token.abs())
        if mode in ("k3", "low_var_kl"):
            self.diagnostics.note_clamped(per_token >= _K3_CLAMP)
        return per_token
