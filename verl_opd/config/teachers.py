"""The teachers of a run, and where each one runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.lookups import attention_of, uses_lora
from verl_opd.config.routing import EVERY_ROW, key_fits, seats_of
from verl_opd.teachers.connection import API_KEY_VARIABLE, ApiKey
from verl_opd.teachers.placements import Placement, choose_placement
from verl_opd.teachers.prompts import TeacherPromptSpec

DEFAULT_NAME = "teacher_model"
# A pass that keeps neither activations nor logits has room for this many of the update's micro-batches at once.
_ROOM = 8
_MOST_TOKENS, _MOST_TOKENS_UNDER_A_MASK = 65536, 16384


@dataclass(frozen=True)
class Teacher:
    name: str
    key: str  # the value of the `teacher_key` column that selects it, or EVERY_ROW
    weight: float
    seat: int  # see `seats_of`
    placement: Placement
    model_path: str | None
    adapter_path: str | None
    url: str | None
    served_model_name: str | None
    api_key: ApiKey
    prompt_spec: TeacherPromptSpec
    ema: float | None
    max_token_len_per_gpu: int | None
    pool_engine: str
    pool_replicas: int
    is_adapter_off: bool  # it is the student's own engine, with the adapter switched off

    def setting(self, field: str) -> str:
        return setting_of(self.name, field)

    def fits(self, value: object) -> bool:
        return key_fits(self.key, value)

    @property
    def named(self) -> str:
        return f"{self.setting('model_path')}={self.model_path}"

    @property
    def by_bytes(self) -> bool:
        return self.prompt_spec.has_teacher_tokens

    @property
    def keys_in_use(self) -> str:
        return " and ".join(map(self.setting, self.prompt_spec.keys_in_use))

    @property
    def unset_adapter_key(self) -> str | None:
        return None if self.adapter_path else self.setting("adapter_path")


def setting_of(teacher: str, field: str) -> str:
    return f"distillation.teacher_models.{teacher}.{field}"


def is_filled_in(entry: Any) -> bool:
    return bool(entry.model_path or entry.url or placement_of(entry, 0).is_student)


def configured_teachers(distillation: Any) -> dict[str, Any]:
    """verl's config always holds `teacher_model`. Beside other teachers, it counts only if it was filled in."""
    entries = dict(distillation.teacher_models)
    if DEFAULT_NAME in entries and len(entries) > 1 and not is_filled_in(entries[DEFAULT_NAME]):
        del entries[DEFAULT_NAME]
    return entries


def placement_of(entry: Any, pool_nodes: int) -> Placement:
    return choose_placement(entry.placement, bool(entry.url), pool_nodes > 0)


def entries_in_use(config: DictConfig) -> dict[str, Any]:
    return configured_teachers(config.distillation) if config.distillation.enabled else {}


def teachers_of(config: DictConfig) -> tuple[Teacher, ...]:
    """For a config that has been through the guards."""
    return describe_teachers(config, OmegaConf.select(config, "verl_opd.facts.teachers") or {})


def describe_teachers(config: DictConfig, summaries: Mapping[str, Mapping[str, Any]]) -> tuple[Teacher, ...]:
    """`summaries` holds the fields of each one's `ModelSummary`, if its files could be read."""
    distillation, student = config.distillation, config.actor_rollout_ref.model
    teachers, entries = [], entries_in_use(config)
    pooled = sum(placement_of(entry, distillation.nnodes).in_pool for entry in entries.values())
    keys = [name if entry.key is None else str(entry.key) for name, entry in entries.items()]
    keys = keys if len(keys) != 1 else [EVERY_ROW]
    for (name, entry), key, seat in zip(entries.items(), keys, seats_of(keys), strict=True):
        placement = placement_of(entry, distillation.nnodes)
        teachers.append(
            Teacher(
                name=name,
                key=key,
                weight=entry.weight,
                seat=seat,
                placement=placement,
                model_path=student.path if placement.is_student else entry.model_path,
                adapter_path=entry.adapter_path,
                url=entry.url,
                served_model_name=entry.served_model_name,
                api_key=_api_key_of(name, entries),
                prompt_spec=_prompt_spec_of(entry, placement, summaries.get(name) or {}),
                ema=entry.ema,
                max_token_len_per_gpu=entry.max_token_len_per_gpu,
                pool_engine=entry.inference.name,
                pool_replicas=_replicas_of(entry, distillation, is_alone=pooled == 1) if placement.in_pool else 0,
                is_adapter_off=placement.is_student and entry.ema is None and uses_lora(config),
            )
        )
    return tuple(teachers)


def compared_temperature(config: DictConfig, teachers: tuple[Teacher, ...]) -> float:
    """Servers return untempered log-probs, and tempering one split of a text is not tempering another."""
    is_tempered = all(teacher.placement.on_engine and not teacher.by_bytes for teacher in teachers)
    return float(config.actor_rollout_ref.rollout.temperature or 1) if is_tempered else 1.0


def _api_key_of(name: str, entries: dict[str, Any]) -> ApiKey:
    """The default variable serves the teachers that name none, unless another teacher names it as its own."""
    setting = setting_of(name, "api_key_env")
    if variable := entries[name].api_key_env:
        return ApiKey(variable, is_required=True, setting=setting)
    is_taken = any(entry.api_key_env == API_KEY_VARIABLE for entry in entries.values())
    return ApiKey(None if is_taken else API_KEY_VARIABLE, setting=setting)


def _prompt_spec_of(entry: Any, placement: Placement, summary: Mapping[str, Any]) -> TeacherPromptSpec:
    given = entry.chat_template_kwargs
    options: Any = OmegaConf.to_container(given, resolve=True) if given else {}
    reads_teachers = entry.chat_template == "own" or (
        entry.chat_template == "auto" and summary.get("reads_own_template")
    )
    return TeacherPromptSpec(
        prompt_key=entry.prompt_key,
        images_key=entry.images_key or None,
        hides_images=entry.images_key is not None and not entry.images_key,
        system_prompt=entry.system_prompt,
        prompt_fn=entry.prompt_fn,
        has_teacher_template=bool(reads_teachers) and not placement.is_student,
        chat_template_kwargs=options,
        has_teacher_tokens=bool(summary.get("by_bytes")),
        has_teacher_processor=bool(summary.get("reads_own_images")),
    )


def replica_width(engine: Any) -> int:
    """The devices of one server. `engine` is a teacher's `inference`, or the rollout's section."""
    stages = engine.get("pipeline_model_parallel_size", 1)
    return int(engine.tensor_model_parallel_size * engine.data_parallel_size * stages)


def _replicas_of(entry: Any, distillation: Any, is_alone: bool) -> int:
    devices = distillation.nnodes * distillation.n_gpus_per_node
    return int(max(1, devices // replica_width(entry.inference)) if is_alone else entry.num_replicas)


def token_budget(teacher: Teacher, section: Any, streams_without_logits: bool, is_packed: bool = True) -> int | None:
    """The tokens of one of its micro-batches, or None for the student's fixed rows. `section` is `actor_rollout_ref`.

    On FSDP, a teacher with an engine of its own streams all its weights to the GPU for each micro-batch.
    """
    if teacher.max_token_len_per_gpu:
        return teacher.max_token_len_per_gpu
    actor, model, references = section.actor, section.model, section.ref.log_prob_max_token_len_per_gpu
    # In bf16, only equal micro-batches make a copy of the student agree with it exactly.
    has_room = streams_without_logits and bool(not teacher.placement.is_student or teacher.prompt_spec.keys_in_use)
    if actor.use_dynamic_bsz:
        if not has_room or references != actor.ppo_max_token_len_per_gpu:
            return int(references)
        students = references
    elif has_room:
        students = actor.ppo_micro_batch_size_per_gpu * (
            section.rollout.prompt_length + section.rollout.response_length
        )
    else:
        return None
    is_flash = attention_of(model).startswith("flash_attention")
    most = _MOST_TOKENS if is_flash and is_packed and model.use_remove_padding else _MOST_TOKENS_UNDER_A_MASK
    return int(max(students, min(_ROOM * students, most)))
