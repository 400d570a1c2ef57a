"""verl's actor worker, with local teachers and our loss."""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_id
from verl.utils.memory_utils import aggressive_empty_cache
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import ResponseIndex
from verl_opd.integration.cluster.worker_warnings import forward_warnings
from verl_opd.integration.plugin import require_hooks
from verl_opd.integration.repairs.engines import building_engines, repair_student
from verl_opd.integration.repairs.optimizer_settings import keeping_optimizer_settings
from verl_opd.integration.repairs.saved_student import finish_saved_student
from verl_opd.integration.rollout.vocabularies import vocabulary_pairs
from verl_opd.integration.worker.byte_teachers import ByteTeachers, HeldCells
from verl_opd.integration.worker.head_access import HeadAccess, check_kernels, head_access_for
from verl_opd.integration.worker.held_states import HeldStates
from verl_opd.integration.worker.local_teachers import LocalTeacher
from verl_opd.integration.worker.loss import TrainingLoss, UpdateInfo
from verl_opd.integration.worker.student import ROWS_MULTIPLE, StudentWorker
from verl_opd.integration.worker.token_passes import ComparisonPass, LogProbPass, TokenPass
from verl_opd.integration.worker.updates import UpdateChecks
from verl_opd.models.inspection import require_sound_files
from verl_opd.objectives.needs import Input
from verl_opd.runs.learning import Updates
from verl_opd.runs.marker import require_marker
from verl_opd.selftest.evidence import Rank
from verl_opd.selftest.machine import examine
from verl_opd.teachers.alignment.projection import Tally

UPDATE_INFO = "opd_update_info"
ONLY_COMPARED = "opd_only_compared"  # no update follows, as in validation
_ON_ACTOR_RANKS = make_nd_compute_dataproto_dispatch_fn(mesh_name="actor")


@dataclass
class RankReport:
    """What a data-parallel rank learnt of its share of a batch."""

    dp_rank: int
    broken_teachers: dict[int, str] = field(default_factory=dict)
    records: dict[int, Tensor] = field(default_factory=dict)
    aligned: dict[int, list[Tally]] = field(default_factory=dict)  # by teacher, if bytes are compared
    updates: Updates = field(default_factory=Updates)
    top_ids: list[Tensor] = field(default_factory=list)  # the teachers', by row; only in a selftest


@dataclass(frozen=True)
class HeldScores:
    """The teachers' scores of this rank's rows. They wait here for the update, since they can be gigabytes."""

    input_ids: Tensor
    fields: dict[str, Tensor]
    states: dict[int, HeldStates]  # by teacher
    cells: dict[int, HeldCells]


class ActorWorker(ActorRolloutRefWorker):
    """The trainer makes a subclass that sets `spec`, since verl hands a worker only part of the config."""

    spec: RunSpec
    actor_worker_cls = StudentWorker

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        require_hooks()
        forward_warnings(self.spec.launch_marker)
        require_marker(self.spec.launch_marker)
        for function in self.spec.objective.functions:
            function.load()  # this node may not see its file
        if self.spec.teachers_are_logit_free:
            check_kernels(self.spec.head_kernel)
        with building_engines():
            self._build_models()

    def _build_models(self) -> None:
        config = copy.deepcopy(self.config)  # verl renames keys of `ref` as it builds the reference model
        spec, is_fsdp = self.spec, config.actor.strategy != "megatron"
        if not spec.student.files_are_checked:
            model, key = config.model, "actor_rollout_ref.model"
            adapter_key = None if model.lora_adapter_path else f"{key}.lora_adapter_path"
            require_sound_files(omega_conf_to_dataclass(model), f"{key}.path={model.path}", adapter_key, is_fsdp)
        super().init_model()
        logit_free = spec.logit_free and not spec.student.logit_free_blocker
        student = (self.actor or self.ref).engine.model_config
        pairs = vocabulary_pairs(spec, student.tokenizer, student.trust_remote_code)
        self._byte_teachers = ByteTeachers(spec, pairs, get_device_id())
        if self.ref:
            self._ref_access = head_access_for(self.ref.engine, logit_free, spec.student.layout, spec.head_kernel)
        if not self.actor:
            return
        self._access = head_access_for(self.actor.engine, logit_free, spec.student.layout, spec.head_kernel)
        repair_student(self.actor.engine, config.model, spec.student_has_adapter)
        self._actor_config = omega_conf_to_dataclass(config.actor)
        self._distillation_config = omega_conf_to_dataclass(self.distillation_config)
        self._teachers = {
            index: LocalTeacher(spec, index, config, self.actor.engine, self._access)
            for index, teacher in enumerate(spec.teachers)
            if teacher.placement.in_trainer
        }
        self._averaged = [local for local in self._teachers.values() if local.teacher.ema is not None]
        self._held: HeldScores | None = None
        self._report = RankReport(self.actor.engine.get_data_parallel_rank())
        aggressive_empty_cache(force_sync=True)  # vLLM sizes its cache by what is free once the teachers are built

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="ref"))
    def compute_ref_log_prob(self, data: TensorDict) -> TensorDict:
        scoring = LogProbPass(self.spec, is_reference=True, foldings=self._byte_teachers.foldings)
        _select_pass(self.ref, self._ref_access, scoring, data)
        return super().compute_ref_log_prob(data)

    @register(dispatch_mode=_ON_ACTOR_RANKS)
    def compute_log_prob(self, data: TensorDict) -> TensorDict:
        is_reference = tensordict_utils.get(data, "no_lora_adapter", default=False)
        _select_pass(self.actor, self._access, LogProbPass(self.spec, is_reference, self._byte_teachers.foldings), data)
        return super().compute_log_prob(data)

    @register(dispatch_mode=_ON_ACTOR_RANKS)
    def score_with_teachers(self, data: TensorDict) -> TensorDict:
        tensordict_utils.maybe_fix_3d_position_ids(data)
        teacher_of_row = batch_layout.row_values(data, batch_layout.TEACHER)
        is_live = ResponseIndex(data).live.any(dim=1).tolist()
        scored: dict[str, dict[int, Tensor]] = {}
        objective, states = self.spec.objective, {}
        is_trained_on = not tensordict_utils.get(data, ONLY_COMPARED, default=False)
        keeps_states = is_trained_on and objective.need_of(Input.TEACHER_STATES) is not None
        for index, local in self._teachers.items():
            own_rows = [row for row, its in enumerate(teacher_of_row) if its == index and is_live[row]]
            scoring = local.score(data, own_rows, keeps_states)
            for name, rows in scoring.fields.items():
                scored.setdefault(name, {}).update(rows)
            if scoring.states:
                states[index] = scoring.states
        cells = self._byte_teachers.align(data, scored)
        with_entropy = objective.need_of(Input.TEACHER_ENTROPY) is not None
        fields = batch_layout.merged_teacher_fields(data, scored, objective.topk, with_entropy)
        self._held = HeldScores(data["input_ids"].values().clone(), fields, states, cells)
        if self.actor.engine.is_mp_src_rank_with_outputs():
            self._report.broken_teachers = self._broken_teachers(data.update(fields), teacher_of_row)
        return TensorDict()

    def _broken_teachers(self, data: TensorDict, teacher_of_row: list[int]) -> dict[int, str]:
        layout, broken = ResponseIndex(data), {}
        values = {name: layout.at_live(field) for name, field in batch_layout.TEACHER_SCORES.items()}
        has_nan = values["log_probs"].isnan().any(dim=1) | values["sampled"].isnan() | values["tail"].isnan()
        flat = [-math.log(self.spec.vocabulary_of(index).size) for index in teacher_of_row]
        is_flat = values["peak"] < 1e-3 + torch.tensor(flat)[layout.rows]
        for row in set(layout.rows.tolist()) - set(layout.rows[~is_flat].tolist()):
            broken[teacher_of_row[row]] = "uniform: every token is equally likely throughout an answer"
        for row in layout.rows[has_nan].unique().tolist():
            broken[teacher_of_row[row]] = "NaN"
        return broken

    def _take_teacher_scores(self, data: TensorDict) -> tuple[dict[int, HeldStates], dict[int, HeldCells]]:
        """Adds the fields to `data`, and returns what is held beside them."""
        held, self._held = self._held, None
        data[batch_layout.ROW] = torch.arange(len(data))[:, None]
        if held is None:
            return {}, {}
        if not torch.equal(held.input_ids, data["input_ids"].values()):
            raise RuntimeError("The rows were reordered after the teachers had scored them.")
        data.update(held.fields)
        self._report.aligned = {index: cells.tallies for index, cells in held.cells.items()}
        return held.states, held.cells

    @register(dispatch_mode=_ON_ACTOR_RANKS)
    def compare_with_teachers(self, data: TensorDict) -> TensorDict:
        comparison = ComparisonPass(self.spec, cells=self._take_teacher_scores(data)[1])
        _select_pass(self.actor, self._access, comparison, data)
        self.actor.infer_batch(data)
        self._report.records = comparison.records
        return TensorDict()

    @register(dispatch_mode=_ON_ACTOR_RANKS)
    def update_actor(self, data: TensorDict) -> TensorDict:
        states, cells = self._take_teacher_scores(data)
        if self.spec.is_selftest:
            self._report.top_ids = [ids.clone() for ids in data[batch_layout.TEACHER_SCORES["ids"]].cpu().unbind()]
        update = tensordict_utils.pop(data, UPDATE_INFO, default=UpdateInfo())
        loss = TrainingLoss(self.spec, self._actor_config, self._distillation_config, update, states, cells)
        _select_pass(self.actor, self._access, loss, data)
        ranks = self.actor.engine.get_data_parallel_size()
        if self.spec.has_prompt_fn:  # most rows may then be masked
            tensordict_utils.assign_non_tensor(data, **{ROWS_MULTIPLE: self.spec.batching.rows_multiple // ranks})
        if updates := self.spec.batching.updates:
            # Episodes with several outputs add rows, and verl would spread those over more updates.
            tensordict_utils.assign_non_tensor(data, mini_batch_size=len(data) * ranks // updates)
        checks = UpdateChecks(self.actor.engine, loss)
        try:
            with checks.installed():
                output = super().update_actor(data)
        finally:
            states.clear()  # memory that the rollouts need back
            cells.clear()
            self._report.updates = checks.updates
        self._report.records = loss.records
        for local in self._averaged if update.ends_batch else []:
            local.follow_student(local.teacher.ema or 0.0)
        return output

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def take_report(self) -> RankReport | None:
        report, self._report = self._report, RankReport(self._report.dp_rank)
        return report if self.actor.engine.is_mp_src_rank_with_outputs() else None

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def examine_rank(self) -> Rank:
        engine = self.actor.engine.engine_config
        dtype = engine.dtype if engine.strategy == "megatron" else (engine.mixed_precision or {}).get("param_dtype")
        name = str(PrecisionType.to_dtype(dtype or "bf16")).removeprefix("torch.")
        return examine(torch.empty(0, device=get_device_id()).device, name, self.spec.head_kernel)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def save_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        for local in self._averaged:
            local.save(local_path)
        super().save_checkpoint(local_path, *arguments, **options)
        if dist.get_rank() == 0:
            generation_config = self.actor.engine.model_config.generation_config
            finish_saved_student(Path(local_path), self.spec.vocabulary.own_stop_ids, generation_config)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_checkpoint(self, local_path: str, *arguments: Any, **options: Any) -> None:
        for local in self._averaged:
            local.load(local_path)
        with keeping_optimizer_settings(self.actor.engine):
            super().load_checkpoint(local_path, *arguments, **options)


def _select_pass(worker: TrainingWorker, access: HeadAccess, token_pass: TokenPass, data: TensorDict) -> None:
    access.set_flags(data)
    worker.set_loss_fn(access.loss_function(token_pass))
