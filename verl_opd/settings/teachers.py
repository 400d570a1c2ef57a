"""The teachers of a run, and where each one runs."""

from dataclasses import dataclass
from typing import Any

PLACEMENTS = ("colocated", "pool", "url", "self")
DEFAULT_NAME = "teacher_model"


@dataclass(frozen=True)
class Teacher:
    name: str
    key: str  # the value of the `teacher_key` column that selects it
    placement: str
    model_path: str | None
    url: str | None
    prompt_key: str | None
    ema: float | None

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
        teachers.append(Teacher(name, key, placement, path, entry.url, entry.prompt_key, entry.ema))
    return tuple(teachers)
