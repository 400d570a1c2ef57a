"""What the trainer asks of the student's ranks besides verl's own calls. `workers` is verl's group of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import transfer_queue as tq
from torch import Tensor
from transfer_queue import KVBatchMeta

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.score_fields import is_score_field
from verl_opd.integration.driver.scored_batch import ScoredBatch, input_fields
from verl_opd.integration.worker.actor import ONLY_COMPARED, UPDATE_INFO
from verl_opd.integration.worker.report import RankReport
from verl_opd.training.host import UpdateInfo
from verl_opd.training.scores import RowId


def score_with_teachers(workers: Any, batch: KVBatchMeta, is_trained_on: bool) -> dict[int, str]:
    """Gives the symptom of each teacher whose output is broken."""
    if not is_trained_on:
        batch.extra_info[ONLY_COMPARED] = True
    workers.score_with_teachers(batch)
    return {index: symptom for report in take_reports(workers) for index, symptom in report.broken_teachers.items()}


def compare_with_teachers(workers: Any, batch: KVBatchMeta) -> None:
    workers.compare_with_teachers(batch)


def gather_fields(workers: Any, batch: KVBatchMeta, update: UpdateInfo) -> dict[RowId, dict[str, Tensor]]:
    """The ranks hold the teachers' scores already, so those of a server are not fetched again."""
    fields = [name for name in batch.fields if not is_score_field(name)]
    workers.gather_fields(replace(batch, fields=fields, extra_info={UPDATE_INFO: update}))
    return {row: found for report in take_reports(workers) for row, found in report.fields.items()}


def take_reports(workers: Any) -> list[RankReport]:
    return [report for report in workers.take_report() if report]


def scored(batch: KVBatchMeta, reports: Sequence[RankReport], spec: RunSpec) -> ScoredBatch:
    padding = [row for row, tag in enumerate(batch.tags) if tag.get("is_padding")]
    data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=input_fields(spec))
    return ScoredBatch(data, batch.keys, reports, spec, padding)
