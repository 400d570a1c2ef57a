"""Marks the prompts whose answer is given, and keeps their rows out of verl's metrics of rollouts."""

import json
from typing import Any

import torch
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.driver.queue_order import keep_given_rows_in_place
from verl_opd.integration.driver.stored_rows import fetch
from verl_opd.training.host import RowCounts
from verl_opd.training.run import TrainingRun


def watch_dispatch(agents: Any, buffer: ReplayBuffer, run: TrainingRun[KVBatchMeta], spec: RunSpec) -> None:
    """New prompts, refills, those of a resume and those of a validation all pass through this one call."""
    if not (run.given and spec.given):
        return
    given, column, dispatch = run.given, spec.given.column, agents.generate_sequences

    def dispatch_with_sources(prompts: TensorDict) -> object:
        if "validate" in prompts:
            run.dispatch_validation()
        else:
            rows = zip(prompts["uid"], prompts["raw_prompt"], prompts[column], strict=True)
            texts = {uid: json.dumps(text, sort_keys=True, default=lambda _: None) for uid, *text in rows}
            prompts[batch_layout.GIVEN] = torch.tensor(run.dispatch(texts), dtype=torch.long)[:, None]
        return dispatch(prompts)

    agents.generate_sequences = dispatch_with_sources
    if given.are_sent_ahead:
        keep_given_rows_in_place(buffer, given.in_flight)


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
