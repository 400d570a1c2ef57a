"""Keeps the rows of given answers out of verl's metrics of rollouts."""

from transfer_queue import KVBatchMeta

from verl_opd.integration.batch import batch_layout
from verl_opd.integration.driver.stored_rows import fetch
from verl_opd.training.host import RowCounts


def _are_given(batch: KVBatchMeta) -> list[bool]:
    """A padding row has the fields of some other row."""
    marks = batch_layout.is_given(fetch(batch, [batch_layout.GIVEN])).tolist()
    return [is_given and not tag.get("is_padding") for is_given, tag in zip(marks, batch.tags, strict=True)]


def count(batch: KVBatchMeta) -> RowCounts:
    given = sum(_are_given(batch))
    return RowCounts(sampled=sum(not tag.get("is_padding") for tag in batch.tags) - given, given=given)


def as_padding(batch: KVBatchMeta) -> KVBatchMeta:
    """verl leaves padding rows out of a step's metrics, and fails if there are no others."""
    marks = zip(batch.tags, _are_given(batch), strict=True)
    tags = [tag | {"is_padding": True} if is_given else tag for tag, is_given in marks]
    if all(tag.get("is_padding") for tag in tags):
        return batch
    return KVBatchMeta(partition_id=batch.partition_id, keys=batch.keys, tags=tags)
