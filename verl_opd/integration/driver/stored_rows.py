"""Reads verl's TransferQueue, which holds the prompts in flight and the rows of each batch."""

from collections.abc import Sequence
from typing import Any

import transfer_queue as tq
from tensordict import TensorDict
from transfer_queue import KVBatchMeta

Tag = dict[str, Any]


def queued(partition: str) -> dict[str, Tag]:
    return dict((tq.kv_list(partition) or {}).get(partition, {}))


def queued_prompts() -> dict[str, Tag]:
    return {uid: tag for uid, tag in queued("train").items() if tag.get("is_prompt")}


def fetch(batch: KVBatchMeta, fields: Sequence[str]) -> TensorDict:
    """Those of `fields` that the batch has."""
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))
