"""The teachers of a run, and where each one runs."""

from dataclasses import dataclass
from typing import Any

from verl_opd.config.lookups import attention_of

PLACEMENTS = ("colocated", "pool", "url", "self")
DEFAULT_NAME = "teacher_model"
# A pass that keeps neither activations nor logits has room for this many of the update's micro-batches at once.
_ROOM = 8
_MOST_TOKENS, _MOST_TOKENS_UNDER_A_MASK = 65536, 16384


@dataclass(frozen=True)
class Teacher:
    name: str
    key: str  # the value of the `teacher_key` column that selects it
    placement: str
    model_path: str | None
    url: str | None
    prompt_key: str | None
    ema: float | None
    max_token_len_per_gpu: int | None = None

    @property
    def in_trainer(self) -> bool:
        """Whether the training workers run it, as opposed to an inference server."""
        return self.placement in ("colocated", "self")

    def setting(self, field: str) -> str:
        return f"distillation.teacher_models.{self.name}.{field}"


def configured_teachers(distillation: Any) -> dict[str, Any]:
    """verl's config always holds `teacher_model`. Beside other teachers, it counts only if it was filled in."""
    entries = dict(distillation.teacher_models)
    default = entries.get(DEFAULT_NAME)
    blank = default is not None and not (default.model_path or default.url or default.placement == "self")
    if blank and len(entries) > 1:
        del entries[DEFAULT_NAME]
    return entries


def placement_of(entry: Any, pool_nodes: int) -> str:
    if entry.placement != "auto":
        return str(entry.placement)
    return "url" if entry.url else "pool" if pool_nodes > 0 else "colocated"


def teachers_of(config: Any) -> tuple[Teacher, ...]:
    distillation = config.distillation
    if not distillation.enabled:
        return ()
    teachers = []
    for name, entry in configured_teachers(distillation).items():
        placement = placement_of(entry, distillation.nnodes)
        path = config.actor_rollout_ref.model.path if placement == "self" else entry.model_path
        key = name if entry.key is None else str(entry.key)
        budget = entry.get("max_token_len_per_gpu")
        teachers.append(Teacher(name, key, placement, path, entry.url, entry.prompt_key, entry.ema, budget))
    return tuple(teachers)


def token_budget(teacher: Teacher, section: Any, streams_without_logits: bool) -> int | None:
    """The tokens of one of its micro-batches, or None for the student's fixed rows. `section` is `actor_rollout_ref`.

    On FSDP, a teacher with an engine of its own streams all its weights to the GPU for each micro-batch.
    """
    if teacher.max_token_len_per_gpu:
        return teacher.max_token_len_per_gpu
    actor, model, references = section.actor, section.model, section.ref.log_prob_max_token_len_per_gpu
    # In bf16, only equal micro-batches make a copy of the student agree with it exactly.
    has_room = streams_without_logits and bool(teacher.placement != "self" or teacher.prompt_key)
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
    most = _MOST_TOKENS if is_flash and model.use_remove_padding else _MOST_TOKENS_UNDER_A_MASK
    return int(max(students, min(_ROOM * students, most)))
