"""One rank's share of the student with its teachers: a batch is scored, then compared or learnt, then reported."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_id
from verl.utils.memory_utils import aggressive_empty_cache
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine_workers import TrainingWorker

from verl_opd.config.spec import RunSpec
from verl_opd.core.log_probs import NO_ID
from verl_opd.integration.batch.batch_layout import nested, row_ids, unread_columns
from verl_opd.integration.batch.score_fields import STUDENTS_TOP, is_score_field
from verl_opd.integration.registries.loss_modes import shows_the_batch
from verl_opd.integration.repairs.engines import repair_student
from verl_opd.integration.repairs.optimizer_settings import keeping_optimizer_settings
from verl_opd.integration.repairs.saved_student import finish_saved_student
from verl_opd.integration.worker.averaged_teachers import load_average, save_average
from verl_opd.integration.worker.before_update import FieldsPass
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.local_teachers import LocalTeacher
from verl_opd.integration.worker.loss import TrainingLoss
from verl_opd.integration.worker.parcels import Deliveries
from verl_opd.integration.worker.policy_model import PolicyModel
from verl_opd.integration.worker.report import RankReport
from verl_opd.integration.worker.scoring import Scoring
from verl_opd.integration.worker.student import ROWS_MULTIPLE
from verl_opd.integration.worker.token_passes import ComparisonPass, StudentsTopPass
from verl_opd.integration.worker.updates import UpdateChecks
from verl_opd.selftest.evidence import Rank
from verl_opd.selftest.machine import examine
from verl_opd.training.host import UpdateInfo


class Learner:
    def __init__(
        self,
        spec: RunSpec,
        config: DictConfig,
        distillation_config: DictConfig,
        actor: TrainingWorker,
        by_bytes: Mapping[int, ByteTeacher],
    ) -> None:
        """`config` is `actor_rollout_ref`."""
        self._spec, self._engine, self._by_bytes = spec, actor.engine, by_bytes
        self.student = PolicyModel(spec, actor)
        repair_student(actor.engine, config.model, spec.student_has_adapter)
        self._actor_config = omega_conf_to_dataclass(config.actor)
        self._distillation_config = omega_conf_to_dataclass(distillation_config)
        local = {
            index: LocalTeacher(spec, index, config, self.student)
            for index, teacher in enumerate(spec.teachers)
            if teacher.placement.beside_student
        }
        self._averaged = [each for each in local.values() if each.teacher.ema is not None]
        self.deliveries = Deliveries(spec, self.student.access.has_head)
        self._scoring = Scoring(spec, local, self.deliveries, by_bytes)
        self.report = RankReport()
        aggressive_empty_cache(force_sync=True)  # vLLM sizes its cache by what is free once the teachers are built

    def find_top_k(self, data: TensorDict) -> TensorDict | None:
        """Of the ranks that share these rows, one gives the result."""
        top, batch = StudentsTopPass(self._spec), self._without_unread(data)
        self.student.select(top, batch)
        self.student.worker.infer_batch(batch)
        if not self._engine.is_mp_src_rank_with_outputs():
            return None
        none = {STUDENTS_TOP: torch.full((1, self._spec.objective.topk), NO_ID, dtype=torch.int32)}
        rows = [top.rows.get(row, none)[STUDENTS_TOP] for row in row_ids(data)]
        return TensorDict({STUDENTS_TOP: nested(rows)}, batch_size=len(rows))

    def score(self, data: TensorDict, is_trained_on: bool) -> None:
        self._scoring.clear()
        self._scoring.cover(data, is_trained_on)
        if self._engine.is_mp_src_rank_with_outputs():
            self.report.broken_teachers = self._scoring.broken_teachers()

    def compare(self, data: TensorDict) -> None:
        with self._using_scores(data, is_trained_on=False) as batch:
            comparison = ComparisonPass(self._spec, self._scoring.table, self._by_bytes)
            self.student.select(comparison, batch)
            self.student.worker.infer_batch(batch)
        self.report.records = comparison.records

    def gather_fields(self, data: TensorDict, update: UpdateInfo) -> None:
        """`data` has been scored, and the scores stay for its update."""
        configs = self._actor_config, self._distillation_config
        fields = FieldsPass(self._spec, *configs, update, self._scoring.table, self._by_bytes)
        batch = self._without_unread(data)
        if fields.needs_the_student(batch):
            tensordict_utils.assign_non_tensor(batch, global_batch_size=len(batch))  # for metrics that nothing reads
            self.student.select(fields, batch)
            self.student.worker.infer_batch(batch)
        elif self._engine.is_mp_src_rank_with_outputs():
            fields.take_from_earlier_passes(batch)
        self.report.fields = fields.rows

    def update(self, data: TensorDict, update: UpdateInfo, train: Callable[[TensorDict], TensorDict]) -> TensorDict:
        """`train` is verl's loop over mini-batches."""
        configs = self._actor_config, self._distillation_config
        loss = TrainingLoss(self._spec, *configs, update, self._scoring.table, self._by_bytes)
        with self._using_scores(data, is_trained_on=True) as batch:
            self.student.select(loss, batch)
            self._size_mini_batches(batch)
            checks = UpdateChecks(self._engine, loss)
            try:
                with checks.installed():
                    output = train(batch)
            finally:
                self.report.updates = checks.updates
        self.report.records, self.report.last_log_probs = loss.records, loss.last_log_probs
        self.report.logged = loss.logged.summed()
        for local in self._averaged if update.ends_batch else []:
            local.follow_student(local.teacher.ema or 0.0)
        return output

    @contextmanager
    def _using_scores(self, data: TensorDict, is_trained_on: bool) -> Iterator[TensorDict]:
        table = self._scoring.table
        try:
            self._scoring.cover(data, is_trained_on)
            self.report.tallies = {(row, teacher): scores.tally for row, teacher, scores in table if scores.tally}
            if self._spec.is_selftest and is_trained_on:
                self.report.top_ids = {row: scores.symbols.ids.clone() for row, _, scores in table}
            yield self._without_unread(data)
        finally:
            self._scoring.clear()  # memory that the rollouts need back
            self.deliveries.clear()

    def _without_unread(self, data: TensorDict) -> TensorDict:
        """verl copies all of a batch whenever it splits it."""
        unread = [] if shows_the_batch(self._spec.objective.loss_mode) else unread_columns(data)
        return data.exclude(*filter(is_score_field, data.keys()), *unread)

    def _size_mini_batches(self, data: TensorDict) -> None:
        batching, ranks = self._spec.batching, self._engine.get_data_parallel_size()
        if self._spec.has_prompt_fn:  # most rows may then be masked
            tensordict_utils.assign_non_tensor(data, **{ROWS_MULTIPLE: batching.rows_multiple // ranks})
        if batching.updates:
            # Episodes with several outputs add rows, and verl would spread those over more updates.
            tensordict_utils.assign_non_tensor(data, mini_batch_size=len(data) * ranks // batching.updates)

    def take_report(self) -> RankReport | None:
        """Of the ranks that share their rows, one reports."""
        report, self.report = self.report, RankReport()
        return report if self._engine.is_mp_src_rank_with_outputs() else None

    def examine(self) -> Rank:
        engine = self._engine.engine_config
        dtype = engine.dtype if engine.strategy == "megatron" else (engine.mixed_precision or {}).get("param_dtype")
        name = str(PrecisionType.to_dtype(dtype or "bf16")).removeprefix("torch.")
        return examine(torch.empty(0, device=get_device_id()).device, name, self._spec.head_kernel)

    @contextmanager
    def saving(self, folder: str) -> Iterator[None]:
        for local in self._averaged:
            save_average(local, folder)
        yield
        if dist.get_rank() == 0:
            finish_saved_student(Path(folder), self._spec.vocabulary.known_stop_ids, self._engine.model_config)

    @contextmanager
    def loading(self, folder: str) -> Iterator[None]:
        for local in self._averaged:
            load_average(local, folder)
        with keeping_optimizer_settings(self._engine):
            yield
