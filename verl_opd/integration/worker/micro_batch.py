"""One micro-batch as tensors [N] at its live tokens: which count, their importance weights, and verl's aggregation."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss

from verl_opd.config.spec import RunSpec
from verl_opd.core.sampled_tail import staleness_ratio
from verl_opd.integration.batch import sampler_mismatch
from verl_opd.integration.worker.batch_scores import BatchScores
from verl_opd.integration.worker.diagnostics import ON_POLICY, Diagnostics
from verl_opd.integration.worker.seats import Seats


class MicroBatch:
    def __init__(
        self,
        spec: RunSpec,
        actor_config: Any,
        model_output: dict[str, Tensor],
        scores: Sequence[BatchScores],
        is_learnt: bool = True,
    ) -> None:
        """Unless it `is_learnt`, it is only read for its fields, and `model_output` need hold no more than those."""
        self._spec, self._actor_config, self.aggregation = spec, actor_config, actor_config.loss_agg_mode
        self.index = index = scores[0].index
        self.data = index.data
        self.outputs = {name: index.live_outputs(output) for name, output in model_output.items()}
        self.seats = Seats(spec, scores, self.outputs)
        self.mask = index.at_live("response_mask").bool()
        self.importance_weights = self.masked("rollout_is_weights") if "rollout_is_weights" in self.data else None
        if is_learnt:
            self._correct_for_sampler()
        self.on_policy = self.mask & index.on_policy
        self.taught = self.mask & index.taught if spec.keeps_untaught_rows else self.mask

    @cached_property
    def totals(self) -> dict[str, int]:
        return {
            "dp_size": self.data["dp_size"],
            "batch_num_tokens": max(1, self.data["batch_num_tokens"]),
            "global_batch_size": max(1, self.data["global_batch_size"]),
            # verl would take the micro-batch's own width, which changes with the split.
            "loss_scale_factor": self._actor_config.loss_scale_factor or self._spec.max_response_length,
        }

    @cached_property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(self.index, self.totals, self._spec.given is not None)

    @cached_property
    def log_probs(self) -> Tensor:
        return self.outputs["log_probs"].masked_fill(~self.mask, 0)

    @cached_property
    def old_log_probs(self) -> Tensor:
        """Without the old-log-prob pass the ratio is exactly 1, and its gradient is that of the log-prob."""
        return self.masked("old_log_probs") if "old_log_probs" in self.data else self.log_probs.detach()

    def masked(self, field: str) -> Tensor:
        return self.index.at_live(field).masked_fill(~self.mask, 0)

    @cached_property
    def staleness(self) -> Tensor:
        """The factor that corrects the sampled tail for as much of it as the importance weights leave."""
        if self.importance_weights is not None:
            drawn_from = self.old_log_probs if "rollout_is_weights" in self.data else self.log_probs
        elif self._spec.tail_reads_sampler and "rollout_log_probs" in self.data:
            drawn_from = self.index.at_live("rollout_log_probs")
        else:
            drawn_from = self.log_probs
        return staleness_ratio(self.log_probs, drawn_from, self.on_policy)

    def aggregated(self, per_token: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Over `tokens`, which are whole rows of the mask, and under the denominator of the whole batch."""
        tokens = self.mask if tokens is None else tokens
        values, groups = per_token.masked_fill(~tokens, 0), self.index.groups()
        shares = [agg_loss(group.pad(values), group.pad(tokens), self.aggregation, **self.totals) for group in groups]
        return torch.stack(shares).sum()

    def aggregated_on_policy(self, per_token: Tensor, metric: str) -> Tensor:
        total = self.aggregated(per_token, self.on_policy)
        self.diagnostics.add_share_of_total(metric, total, ON_POLICY)
        return total

    def _correct_for_sampler(self) -> None:
        """Importance weights and rejection, where the trainer had no old log-probs to compute them from."""
        spec, settings, index = self._spec, self._spec.rollout_correction, self.index
        if "rollout_log_probs" not in self.data:
            return
        sampler, on_policy = index.at_live("rollout_log_probs"), index.on_policy
        if spec.old_policy_is_recomputed and "old_log_probs" in self.data:  # given answers alone skip that pass
            before_update = index.at_live("old_log_probs")
        else:
            before_update = self.outputs["log_probs"].detach()
            if (settings["rollout_is"] or settings["rollout_rs"]) and (counted := self.mask & on_policy).any():
                found = sampler_mismatch.correction(index, before_update, sampler, counted.long(), settings)
                self.mask = found.mask.bool().where(on_policy, self.mask)
                if found.weights is not None:
                    self.importance_weights = found.weights.where(on_policy, 1)
        if spec.sequence_error_threshold is not None:
            errors = (before_update - sampler).abs().exp().masked_fill(~on_policy, 0)
            error = index.row_sums(errors) / index.row_tokens.clamp(min=1)
            rejected = (error > spec.sequence_error_threshold)[index.rows]
            self.mask = self.mask & ~rejected
            self.diagnostics.add_mean_at_ends("seq_logprob_error_masked_share", rejected, ON_POLICY)
