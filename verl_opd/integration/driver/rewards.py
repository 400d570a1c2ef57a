"""The trainer's part in rewards: its own reward workers, a colocated reward model's failures, and the metrics."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1 import trainer_base
from verl.utils import tensordict_utils

from verl_opd.integration.replacing import replaced
from verl_opd.integration.rollout.reward_actor import RewardManager
from verl_opd.integration.rollout.scoring import UNSCORED, is_unscored, metrics_of_the_scored

_METRICS = {"critic/score": "rm_scores", "critic/rewards": "token_level_rewards"}
_STATISTICS: dict[str, Any] = {"mean": fmean, "max": max, "min": min}

_VerlTrainer: Any = object


class Rewards(_VerlTrainer):
    """A mixin over verl's trainers."""

    def _setup(self) -> None:
        with replaced(trainer_base, "RewardLoopManager", RewardManager):
            super()._setup()

    def _compute_reward_colocate(self, batch: Any, metrics: dict[str, Any] | None = None) -> Any:
        """Does for the whole batch what an agent worker does for one episode whose reward fails."""
        batch = super()._compute_reward_colocate(batch, metrics)
        failures = zip(map(_episode, batch.keys), self.reward_loop_manager.failures, strict=True)
        failed = {episode: failure for episode, failure in failures if failure}
        if not failed:
            return batch
        self._watch.add_reward_failures(list(failed.values()))
        keys = [key for key in batch.keys if _episode(key) in failed]
        if batch.partition_id == "val" or not self.spec.objective.task_rewards:
            _mark_unscored(keys, batch.partition_id)
            return batch
        tq.kv_clear(keys=keys, partition_id=batch.partition_id)
        kept = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if _episode(key) not in failed}
        self._watch.require_some(kept)
        return KVBatchMeta(
            keys=list(kept), tags=list(kept.values()), partition_id=batch.partition_id, extra_info=batch.extra_info
        )

    def _val_metrics_update(self, *arguments: Any, **options: Any) -> dict[str, float]:
        return metrics_of_the_scored(super()._val_metrics_update, *arguments, **options)

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *arguments: Any, **options: Any) -> None:
        """verl averages the placeholders of unscored rows too. A run that trains on rewards has no such rows."""
        super()._compute_metrics(batch, metrics, *arguments, **options)
        if self.spec.objective.task_rewards:
            return
        fields = ["extra_fields", *_METRICS.values()]
        data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)
        rows = zip(data["extra_fields"], batch.tags, strict=True)
        is_scored = [
            not (is_unscored(extra) or tag.get("is_padding")) for extra, tag in rows
        ]  # given rows have that tag
        for prefix, field in _METRICS.items():
            by_row = zip(data[field if field in data else "rm_scores"].unbind(), is_scored, strict=True)
            rewards = [float(row.sum()) for row, counts in by_row if counts]
            for name, statistic in _STATISTICS.items():
                metrics.pop(f"{prefix}/{name}", None)
                if rewards:
                    metrics[f"{prefix}/{name}"] = statistic(rewards)


def _episode(key: str) -> str:
    """Keys are <uid>_<episode>_<output>."""
    return key.rsplit("_", 1)[0]


def _mark_unscored(keys: Sequence[str], partition: str) -> None:
    data = tq.kv_batch_get(keys=keys, partition_id=partition, select_fields=["extra_fields", "rm_scores"])
    zeros = [torch.zeros_like(row) for row in data["rm_scores"].unbind()]
    fields = {
        "extra_fields": [extra | {"reward_extra_info": {UNSCORED: 1.0}} for extra in data["extra_fields"]],
        "rm_scores": torch.nested.as_nested_tensor(zeros, layout=torch.jagged),
    }
    tq.kv_batch_put(keys=keys, partition_id=partition, fields=tensordict_utils.get_tensordict(fields))
