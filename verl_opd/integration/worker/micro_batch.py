"""One micro-batch as tensors [B, R]: which tokens count, their importance weights, and verl's aggregation."""

from typing import Any

from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from verl_opd.config.spec import RunSpec
from verl_opd.core.sampled_tail import staleness_ratio
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import ResponseIndex
from verl_opd.integration.worker.diagnostics import OWN, Diagnostics


class MicroBatch:
    def __init__(
        self, spec: RunSpec, actor_config: Any, model_output: dict[str, Tensor], layout: ResponseIndex
    ) -> None:
        self._spec, self._aggregation, self.layout = spec, actor_config.loss_agg_mode, layout
        self.data = data = layout.data
        self.outputs = {name: layout.from_sequences(output) for name, output in model_output.items()}
        self.totals = {
            "dp_size": data["dp_size"],
            "batch_num_tokens": max(1, data["batch_num_tokens"]),
            "global_batch_size": max(1, data["global_batch_size"]),
            # verl would take the micro-batch's own width, which changes with the split.
            "loss_scale_factor": actor_config.loss_scale_factor or spec.max_response_length,
        }
        self.diagnostics = Diagnostics(layout, self.totals, spec.given is not None)
        self.diagnostics.describe_student(self.outputs, spec.vocabulary)
        self.symbol_log_probs = self.outputs["symbol_log_probs"]
        if spec.teachers:
            self.teacher_log_probs = layout.teacher_log_probs()
            self.diagnostics.describe_comparison(self.outputs, self.teacher_log_probs - self.symbol_log_probs.detach())

        self.mask = layout.padded("response_mask").bool()
        self.importance_weights = self.masked("rollout_is_weights") if "rollout_is_weights" in data else None
        self._correct_for_sampler()
        self.own = self.mask & layout.own
        self.taught = self.mask & layout.taught if spec.keeps_untaught_rows else self.mask
        self.log_probs = self.outputs["log_probs"].masked_fill(~self.mask, 0)
        # Without the old-log-prob pass the ratio is exactly 1, and its gradient is that of the log-prob.
        self.old_log_probs = self.masked("old_log_probs") if "old_log_probs" in data else self.log_probs.detach()

    def masked(self, field: str) -> Tensor:
        return self.layout.padded(field).masked_fill(~self.mask, 0)

    def comparable(self, field: str) -> Tensor:
        """The log-probs that an earlier pass left for a comparison with the teacher's."""
        return self.layout.from_sequences(self.data[field])

    def old_symbol_log_probs(self) -> Tensor:
        if batch_layout.OLD_SYMBOL_LOG_PROBS in self.data:
            return self.comparable(batch_layout.OLD_SYMBOL_LOG_PROBS)
        return self.symbol_log_probs.detach()

    def tail_term(self) -> Tensor:
        """The sampled tail, corrected for as much of the samples' staleness as the importance weights leave."""
        if self.importance_weights is not None:
            drawn_from = self.old_log_probs if "rollout_is_weights" in self.data else self.log_probs
        elif self._spec.tail_reads_sampler and "rollout_log_probs" in self.data:
            drawn_from = self.layout.padded("rollout_log_probs")
        else:
            drawn_from = self.log_probs
        return self.outputs["tail_term"] * staleness_ratio(self.log_probs, drawn_from, self.own)

    def aggregated(self, per_token: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Over `tokens`, which are whole rows of the mask, and under the denominator of the whole batch."""
        tokens = self.mask if tokens is None else tokens
        return agg_loss(per_token.masked_fill(~tokens, 0), tokens, self._aggregation, **self.totals)

    def aggregated_on_policy(self, per_token: Tensor, metric: str) -> Tensor:
        total = self.aggregated(per_token, self.own)
        self.diagnostics.add_share_of_total(metric, total, OWN)
        return total

    def _correct_for_sampler(self) -> None:
        """Importance weights and rejection, where the trainer had no old log-probs to compute them from."""
        spec, correction = self._spec, self._spec.rollout_correction
        if "rollout_log_probs" not in self.data:
            return
        sampler, own = self.layout.padded("rollout_log_probs"), self.layout.own
        if spec.old_policy_is_recomputed and "old_log_probs" in self.data:  # given answers alone skip that pass
            before_update = self.layout.padded("old_log_probs")
        else:
            before_update = self.outputs["log_probs"].detach()
            if (correction["rollout_is"] or correction["rollout_rs"]) and (self.mask & own).any():
                weights, mask, _ = compute_rollout_correction_and_rejection_mask(
                    before_update, sampler, (self.mask & own).long(), **correction
                )
                self.mask = mask.bool().where(own, self.mask)
                if weights is not None:
                    self.importance_weights = weights.batch["rollout_is_weights"].where(own, 1)
        if spec.sequence_error_threshold is not None:
            errors = (before_update - sampler).abs().exp().masked_fill(~own, 0)
            error = errors.sum(dim=1) / own.sum(dim=1).clamp(min=1)
            rejected = (error > spec.sequence_error_threshold)[:, None].expand_as(own)
            self.mask = self.mask & ~rejected
            self.diagnostics.add_mean_at_ends("seq_logprob_error_masked_share", rejected, OWN)
