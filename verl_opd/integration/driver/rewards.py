"""The rows that have no reward: those that nothing can score, and those on which a colocated reward model fails."""

import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.protocol import DataProto
from verl.utils import tensordict_utils

from verl_opd.integration.batch import batch_layout
from verl_opd.integration.driver.stored_rows import fetch
from verl_opd.integration.rollout.reward_actor import RewardManager
from verl_opd.integration.rollout.scoring import UNSCORED, is_unscored
from verl_opd.training.run import TrainingRun

_METRICS = {"critic/score": "rm_scores", "critic/rewards": "token_level_rewards"}


def of_scored_rows(batch: KVBatchMeta) -> dict[str, list[float]]:
    data = fetch(batch, ["extra_fields", batch_layout.GIVEN, *_METRICS.values()])
    rows = zip(data["extra_fields"], batch.tags, batch_layout.is_given(data).tolist(), strict=True)
    counts = [not (is_unscored(extra) or tag.get("is_padding") or is_given) for extra, tag, is_given in rows]
    fields = {prefix: data[field if field in data else "rm_scores"] for prefix, field in _METRICS.items()}
    return {
        prefix: [float(row.sum()) for row, is_scored in zip(field.unbind(), counts, strict=True) if is_scored]
        for prefix, field in fields.items()
    }


class BatchRewards:
    """Does for a colocated reward model's whole batch what an agent worker does for one episode whose reward fails."""

    def __init__(self, run: TrainingRun[KVBatchMeta]) -> None:
        self._run = run
        self.batch: KVBatchMeta = None  # the last one sampled, which verl scores next
        self._dropped: set[str] = set()

    def watch(self, manager: RewardManager) -> None:
        score = manager.compute_rm_score

        def score_and_settle(data: DataProto) -> DataProto:
            scored = score(data)
            self._settle(scored, manager.failures)
            return scored

        manager.compute_rm_score = score_and_settle  # type: ignore[method-assign]

    def _settle(self, scored: DataProto, failures: list[str]) -> None:
        keys, partition = self.batch.keys, self.batch.partition_id
        failed = {_episode(key): failure for key, failure in zip(keys, failures, strict=True) if failure}
        if not failed:
            return
        rows = {key: row for row, key in enumerate(keys) if _episode(key) in failed}
        if self._run.rewards_failed(list(failed.values())):
            scored.batch["rm_scores"][list(rows.values())] = 0
            _mark_unscored(list(rows), partition)
        else:
            self._dropped = set(rows)

    def without_failed_rows(self, batch: KVBatchMeta) -> KVBatchMeta:
        dropped, self._dropped = self._dropped, set()
        if not dropped:
            return batch
        tq.kv_clear(keys=list(dropped), partition_id=batch.partition_id)
        kept = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if key not in dropped}
        return KVBatchMeta(
            keys=list(kept), tags=list(kept.values()), partition_id=batch.partition_id, extra_info=batch.extra_info
        )


def _episode(key: str) -> str:
    """Keys are <uid>_<episode>_<output>."""
    return key.rsplit("_", 1)[0]


def _mark_unscored(keys: list[str], partition: str) -> None:
    data = tq.kv_batch_get(keys=keys, partition_id=partition, select_fields=["extra_fields"])
    fields = {"extra_fields": [extra | {"reward_extra_info": {UNSCORED: 1.0}} for extra in data["extra_fields"]]}
    tq.kv_batch_put(keys=keys, partition_id=partition, fields=tensordict_utils.get_tensordict(fields))
