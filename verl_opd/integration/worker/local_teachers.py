"""Teachers on a training engine in this process: one of their own, or the student's with its adapter off."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf, open_dict
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_id
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig

from verl_opd.config.dedicated import MEGATRON_SIZES
from verl_opd.config.megatron import teacher_overrides
from verl_opd.config.passes import micro_batch_group, sequence_shards
from verl_opd.config.spec import ModelSummary, RunSpec
from verl_opd.config.teachers import Teacher, token_budget
from verl_opd.integration.batch.teacher_batch import teacher_batch
from verl_opd.integration.worker.head_access import head_access_for
from verl_opd.integration.worker.policy_model import PolicyModel
from verl_opd.integration.worker.teacher_pass import TeacherOutput, TeacherPass
from verl_opd.models.inspection import require_sound_files
from verl_opd.models.trial import PACKED

# What a teacher takes over from the student's model config; the rest describes the student alone.
_SHARED_MODEL_KEYS = ("_target_", "trust_remote_code", "use_shm", "external_lib", "use_remove_padding", "use_liger")

# Megatron's process groups are global, so every model in a process is laid out alike.
_MEGATRON_PARALLELISM = (*MEGATRON_SIZES, "virtual_pipeline_model_parallel_size")
_UNREAD = ModelSummary(vocab_size=0, stop_ids=[])


class LocalTeacher:
    engine: Any

    def __init__(self, spec: RunSpec, index: int, config: DictConfig, student: PolicyModel | None = None) -> None:
        """`config` is `actor_rollout_ref`. A dedicated teacher has no `student` beside it."""
        self._spec, self._index, self._config = spec, index, config
        self.teacher = teacher = spec.teachers[index]
        self._student: Any = student.worker.engine if student else None
        self._streams_without_logits = False
        if student and teacher.is_adapter_off:
            self.engine, self._access = self._student, student.access
            return
        summary = spec.teacher_models[index]
        self.engine = _forward_only_engine(teacher, config, summary, spec.student)
        logit_free = spec.teachers_are_logit_free and not summary.logit_free_blocker
        self._streams_without_logits = logit_free and config.actor.strategy != "megatron"
        self._access = head_access_for(self.engine, logit_free, summary.packing, spec.head_kernel)
        if teacher.ema is not None:
            self.follow_student(1.0)  # a new adapter starts from random values

    def score(self, data: TensorDict, rows: list[int], keeps_states: bool) -> TeacherOutput:
        """Every rank must call this, even with no rows: the engine's collectives need them all."""
        actor, scoring = self._config.actor, TeacherPass(self._spec, self._index, keeps_states)
        most = _largest_of_all_ranks(len(rows))
        if not most:
            return scoring.output
        micro_batch_size = 1 if actor.use_dynamic_bsz else actor.ppo_micro_batch_size_per_gpu
        multiple = micro_batch_size * micro_batch_group(actor)
        size = math.ceil(most / multiple) * multiple
        batch = teacher_batch(self._spec, self._index, data, rows, size)
        # The teacher's own prompts may be longer than any that the configured budget allows for.
        longest = _largest_of_all_ranks(int(batch["input_ids"].offsets().diff().max()))
        is_packed = self.engine.model_config.use_remove_padding
        budget = token_budget(self.teacher, self._config, self._streams_without_logits, is_packed)
        tensordict_utils.assign_non_tensor(
            batch,
            use_remove_padding=is_packed,
            use_dynamic_bsz=budget is not None,
            micro_batch_size_per_gpu=micro_batch_size,
            max_token_len_per_gpu=max(budget or 0, math.ceil(longest / sequence_shards(actor))),
        )
        self._access.set_flags(batch)
        with self.engine.eval_mode(), self.engine.disable_adapter() if self.teacher.is_adapter_off else nullcontext():
            self.engine.infer_batch(batch, loss_function=self._access.loss_function(scoring))
        return scoring.output

    @torch.no_grad()
    def follow_student(self, rate: float) -> None:
        """teacher += rate × (student − teacher). Both are sharded alike, so each rank updates its own part."""
        for teachers, students in zip(_shards(self.engine), _shards(self._student), strict=True):
            teachers.lerp_(students.to(teachers), rate)

    def state_dict(self) -> dict[str, Any]:
        """Of a moving average, this rank's part."""
        return {"shards": _shards(self.engine)}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for teachers, shard in zip(_shards(self.engine), state["shards"], strict=True):
            teachers.copy_(shard)


def _largest_of_all_ranks(number: int) -> int:
    largest = torch.tensor(number, device=get_device_id())
    dist.all_reduce(largest, op=dist.ReduceOp.MAX)
    return int(largest)


def _shards(engine: Any) -> list[Tensor]:
    engine.module.reshard()  # after a forward pass, the root still holds its whole parameters
    parameters = [parameter.detach() for parameter in engine.module.parameters()]
    return [parameter.to_local() if hasattr(parameter, "to_local") else parameter for parameter in parameters]


def _forward_only_engine(teacher: Teacher, config: DictConfig, summary: ModelSummary, student: ModelSummary) -> Any:
    """Built from `actor_rollout_ref.ref`, but not in the reference model's slot: a run may need both."""
    actor = omega_conf_to_dataclass(config.actor)
    model = omega_conf_to_dataclass(model_config_of(teacher, config, summary))
    if not (summary.files_are_checked or teacher.placement.is_student):
        require_sound_files(model, teacher.named, teacher.unset_adapter_key, actor.strategy != "megatron")
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model,
            engine_config=omega_conf_to_dataclass(engine_config_of(teacher, config, summary, student)),
            optimizer_config=actor.optim,
            checkpoint_config=actor.checkpoint,
        )
    )
    worker.reset()
    return worker.engine


def model_config_of(teacher: Teacher, config: DictConfig, summary: ModelSummary = _UNREAD) -> Any:
    model = copy.deepcopy(config.model)
    if teacher.placement.is_student:
        model.mtp.enable = model.mtp.enable_train = False  # its extra heads would run and never be read
        return model
    overrides = {name: value for name, value in model.override_config.items() if name == "attn_implementation"}
    settings = {key: model[key] for key in _SHARED_MODEL_KEYS}
    settings |= {"path": teacher.model_path, "override_config": overrides}
    if summary.packing:
        overrides["attn_implementation"], settings["use_remove_padding"] = summary.attention, summary.packing == PACKED
    if teacher.adapter_path:
        # verl loads an adapter only if it is given some rank, and then takes the adapter's own.
        settings |= {"lora_adapter_path": teacher.adapter_path, "lora_rank": 1}
    return OmegaConf.create(settings)


def engine_config_of(
    teacher: Teacher, config: DictConfig, summary: ModelSummary = _UNREAD, student: ModelSummary = _UNREAD
) -> Any:
    actor = config.actor
    section = "megatron" if actor.strategy == "megatron" else "fsdp_config"
    # A moving average is updated shard by shard, so it is laid out like the student.
    engine = copy.deepcopy((config.ref if teacher.ema is None else actor)[section])
    with open_dict(engine):
        engine.forward_only, engine.strategy = True, actor.strategy
        if section == "megatron":
            # Megatron's own checkpoint format holds the student, whose weights would be loaded as the teacher's.
            engine.use_dist_checkpointing = teacher.placement.is_student and actor.megatron.use_dist_checkpointing
            for key in (*_MEGATRON_PARALLELISM, "dist_checkpointing_path"):
                engine[key] = actor.megatron[key]
            if not summary.experts:
                engine.expert_model_parallel_size = 1
            engine.override_transformer_config = teacher_overrides(config, summary, student)
        else:
            engine.ulysses_sequence_parallel_size = sequence_shards(actor)
            if teacher.ema is not None:
                engine.model_dtype = "fp32"  # its updates are below bf16's resolution
    return engine
