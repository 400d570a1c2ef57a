"""verl's importance weights, rejection and metrics for the gap between trainer and sampler, on ragged rows.

verl's function takes a padded batch. Where that would be mostly padding, its parts run here on all tokens as one row,
and on each row's sum or mean as one token.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from verl.protocol import DataProto
from verl.trainer.ppo import rollout_corr_helper as verl_correction
from verl.utils.debug.metrics import calculate_debug_metrics

from verl_opd.integration.batch.ragged import RaggedRows

_REJECTION_RULES = {f"{level}_k{k}" for level in ("token", "seq_sum", "seq_mean", "seq_max") for k in (1, 2, 3)}
_OF_TOKENS = ("kl", "k3_kl", "chi2_token")
_WEIGHTS_OF_TOKENS = tuple(f"rollout_is_{name}" for name in ("mean", "std", "eff_sample_size", "oob_ratio"))


@dataclass(frozen=True)
class Correction:
    weights: Tensor | None  # [N]
    mask: Tensor  # [N], without the rejected tokens
    metrics: dict[str, float]


def probability_gaps(trainer: Tensor, sampler: Tensor, mask: Tensor) -> dict[str, float]:
    """What verl logs after its old-log-prob pass. Each is [N]."""
    fields = {"old_log_probs": trainer, "rollout_log_probs": sampler, "response_mask": mask, "responses": mask}
    return dict(calculate_debug_metrics(DataProto.from_dict({name: each[None] for name, each in fields.items()})))


def correction(
    tokens: RaggedRows, trainer: Tensor, sampler: Tensor, mask: Tensor, settings: Mapping[str, Any]
) -> Correction:
    """Both log-probs and the mask are [N], and the mask keeps some token. `settings` are keys of verl's function."""
    rules = _listed(settings["rollout_rs"])
    if len(tokens.groups()) == 1 or not _REJECTION_RULES.issuperset(rules):
        whole = tokens.whole
        padded = (whole.pad(each) for each in (trainer, sampler, mask))
        found, kept, metrics = verl_correction.compute_rollout_correction_and_rejection_mask(*padded, **settings)
        weights = None if found is None else whole.unpad(found.batch["rollout_is_weights"])
        return Correction(weights, whole.unpad(kept), metrics)

    rows, log_ratio = _MaskedRows(tokens, mask), trainer - sampler
    weights, metrics = None, _off_policy_metrics(rows, trainer, sampler)
    if settings["rollout_is"] is not None and settings["rollout_is_threshold"] is not None:
        weights, of_weights = _importance_weights(rows, log_ratio, settings)
        metrics |= of_weights
    if settings["rollout_rs"] is not None:
        mask, of_rejection = _rejection(rows, log_ratio, settings["rollout_rs"], settings["rollout_rs_threshold"])
        metrics |= of_rejection
    return Correction(weights, mask, {f"rollout_corr/{name}": value for name, value in metrics.items()})


class _MaskedRows:
    """Reduces [N] to [B] over the tokens of a mask. A row without any gets 0, as in verl."""

    def __init__(self, tokens: RaggedRows, mask: Tensor) -> None:
        self._tokens, self.mask, self.of_token = tokens, mask, tokens.rows
        self._counts = tokens.row_sums(mask)
        self.have_tokens = self._counts > 0

    def sum(self, values: Tensor) -> Tensor:
        return self._tokens.row_sums(values.masked_fill(self.mask == 0, 0))

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self._counts.clamp(min=1)

    def max(self, values: Tensor) -> Tensor:
        """Of values that are not negative."""
        return self._tokens.by_row(lambda group: group.pad(values.masked_fill(self.mask == 0, 0)).amax(dim=1))

    def share_of_tokens(self, chosen: Tensor) -> float:
        return float((chosen & (self.mask != 0)).sum() / self._counts.sum())


def _off_policy_metrics(rows: _MaskedRows, trainer: Tensor, sampler: Tensor) -> dict[str, float]:
    metrics_of, one_each = verl_correction.compute_offpolicy_metrics, rows.have_tokens[:, None]
    of_tokens = metrics_of(trainer[None], sampler[None], rows.mask[None])
    of_means = metrics_of(rows.mean(trainer)[:, None], rows.mean(sampler)[:, None], one_each)
    sums = rows.sum(trainer - sampler)[:, None]
    of_sums = metrics_of(sums, torch.zeros_like(sums), one_each)
    return dict(of_means) | {name: of_tokens[name] for name in _OF_TOKENS} | {"chi2_seq": of_sums["chi2_seq"]}


def _importance_weights(
    rows: _MaskedRows, log_ratio: Tensor, settings: Mapping[str, Any]
) -> tuple[Tensor, dict[str, float]]:
    weigh, one_each = verl_correction.compute_rollout_correction_weights, rows.have_tokens[:, None]
    level, threshold = settings["rollout_is"], settings["rollout_is_threshold"]
    normalizes = settings.get("rollout_is_batch_normalize", False)
    if level != "token":
        sums = rows.sum(log_ratio)
        weights, metrics = weigh(sums[:, None], one_each, level, threshold, normalizes)
        of_tokens = weigh(sums[rows.of_token][None], rows.mask[None], "token", threshold)[1]
        metrics |= {name: of_tokens[name] for name in _WEIGHTS_OF_TOKENS if name in of_tokens}
        return weights[rows.of_token, 0] * rows.mask, metrics
    weights, metrics = weigh(log_ratio[None], rows.mask[None], level, threshold, normalizes)
    truncated = weights[0] * metrics.get("rollout_is_batch_norm_factor", 1)
    means = (rows.mean(each)[:, None] for each in (truncated, _bounded(log_ratio).exp()))
    lower, upper = _limits(threshold)
    of_means = verl_correction.compute_is_metrics(*means, log_ratio, one_each, level, upper, lower)
    return weights[0], metrics | {name: value for name, value in of_means.items() if "_seq_" in name}


def _rejection(
    rows: _MaskedRows, log_ratio: Tensor, rules_text: str, thresholds_text: str | float
) -> tuple[Tensor, dict[str, float]]:
    # On one token, for verl's refusal of settings that it cannot read.
    verl_correction.compute_rollout_rejection_mask(torch.zeros(1, 1), torch.ones(1, 1), rules_text, thresholds_text)
    rules, thresholds = list(dict.fromkeys(_listed(rules_text))), _listed(thresholds_text)
    log_ratio = _bounded(log_ratio)
    metrics: dict[str, float] = {}
    estimates = {"k1": -log_ratio, "k2": 0.5 * log_ratio**2, "k3": log_ratio.exp() - 1 - log_ratio}
    reductions = {"token": rows.mean, "seq_sum": rows.sum, "seq_mean": rows.mean, "seq_max": rows.max}
    any_rejects = torch.zeros_like(log_ratio, dtype=torch.bool)
    for rule, threshold in zip(rules, thresholds * (len(rules) // len(thresholds)), strict=True):
        level, _, estimate = rule.rpartition("_")
        of_rows = reductions[level](estimates[estimate])
        of_tokens = estimates[estimate] if level == "token" else of_rows[rows.of_token]
        is_two_sided = estimate == "k1"
        lower, upper = map(math.log, _limits(threshold)) if is_two_sided else (0.0, float(threshold))
        rejects = ~(of_tokens <= upper) | ((of_tokens < lower) & is_two_sided)
        any_rejects |= rejects
        metrics |= verl_correction.compute_rs_metrics(
            rule,
            of_tokens,
            rows.mask,
            rows.have_tokens,
            level="token" if level == "token" else "sequence",
            per_sequence_values=of_rows,
            rollout_rs_threshold=upper,
            rollout_rs_threshold_lower=lower,
            apply_lower_threshold=is_two_sided,
        )
        metrics[f"rollout_rs_{rule}_masked_fraction"] = rows.share_of_tokens(rejects)
        rows_hit = (rows.sum(rejects) > 0)[rows.have_tokens]
        metrics[f"rollout_rs_{rule}_seq_masked_fraction"] = float(rows_hit.float().mean())
    metrics["rollout_rs_masked_fraction"] = rows.share_of_tokens(any_rejects)
    metrics["rollout_rs_seq_masked_fraction"] = float((rows.sum(any_rejects) > 0).float().mean())
    return rows.mask.masked_fill(any_rejects, 0), metrics


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-verl_correction.SAFETY_BOUND, verl_correction.SAFETY_BOUND)


def _listed(setting: str | float | None) -> list[str]:
    return [] if setting is None else [part.strip() for part in str(setting).split(",") if part.strip()]


def _limits(threshold: str | float) -> tuple[float, float]:
    """Of a ratio: `lower_upper`, or the upper one alone."""
    *lower, upper = map(float, str(threshold).split("_"))
    return lower[0] if lower else 1 / upper, upper
