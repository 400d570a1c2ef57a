"""Calls one of verl's policy losses, which take padded rows, on the tokens that the student wrote."""

from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo.core_algos import get_policy_loss_fn

from verl_opd.integration.batch.ragged import PaddedRows
from verl_opd.integration.worker.micro_batch import MicroBatch

# These add up over rows, and their metrics are means over tokens. Any other may compare rows, as kl_cov does.
ROW_BY_ROW = ("vanilla", "gspo", "geo_mean", "gpg", "cispo", "sapo", "dppo_tv", "dppo_kl")


def policy_gradient(
    batch: MicroBatch, mode: str, clips: Any, advantages: Tensor, weights: Tensor | None
) -> tuple[Tensor, dict[str, float]]:
    """`clips` is the dataclass of verl's from which the policy loss reads its settings."""
    counted = batch.on_policy
    fields = {"old_log_prob": batch.old_log_probs, "log_prob": batch.log_probs, "advantages": advantages}
    fields = {name: values.masked_fill(~counted, 0) for name, values in fields.items()} | {"response_mask": counted}

    def on_rows(group: PaddedRows) -> tuple[Tensor, dict[str, float]]:
        totals, scale, rows = batch.totals, 1.0, group.shape[0]
        if mode == "geo_mean":  # verl 0.9.1 averages this one over the rows that it gets, whatever the totals
            scale = rows * totals["dp_size"] / totals["global_batch_size"]
            totals = totals | {"dp_size": 1, "global_batch_size": rows}
        clips.global_batch_info.update(totals)
        loss, metrics = get_policy_loss_fn(mode)(
            **{name: group.pad(values) for name, values in fields.items()},
            loss_agg_mode=batch.aggregation,
            config=clips,
            rollout_is_weights=None if weights is None else group.pad(weights),
        )
        return scale * loss, metrics

    groups = batch.index.groups() if mode in ROW_BY_ROW else [batch.index.whole]
    if len(groups) == 1:
        return on_rows(groups[0])
    losses, metrics = zip(*map(on_rows, groups), strict=True)
    tokens = torch.stack([counted[group.slots].sum() for group in groups])
    shares = list(zip((tokens / tokens.sum().clamp(min=1)).tolist(), metrics, strict=True))
    return torch.stack(losses).sum(), {name: sum(share * each[name] for share, each in shares) for name in metrics[0]}
