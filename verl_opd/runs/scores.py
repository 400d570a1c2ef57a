"""What `verl-opd eval` has found, as it is stored in the run folder."""

from dataclasses import asdict, dataclass, field, fields
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from verl_opd.runs.versioned import read_versioned, write_versioned
from verl_opd.secrecy import hide_secrets

SCORES_FOLDER = "scores"
BASE = "base"
SAMPLING = "actor_rollout_ref.rollout.val_kwargs"
# A score can stand beside a run's validation only if these are the same.
_SETTINGS = (
    *(f"data.{key}" for key in ("val_files", "val_max_samples", "max_prompt_length", "max_response_length")),
    *(f"{SAMPLING}.{key}" for key in ("temperature", "top_p", "top_k", "n")),
    "data.apply_chat_template_kwargs",
    "reward.custom_reward_function",
)


@dataclass(frozen=True)
class SourceScores:
    """One model on one data source."""

    by_prompt: dict[str, float]  # the mean score of each row; empty if nothing scores them
    answers: int  # that have a score
    mean_length: float
    truncated_share: float
    extremes: list[float] = field(default_factory=list)  # the lowest and the highest score of an answer
    failed: dict[str, int] = field(default_factory=dict)  # by row, the answers whose reward failed
    answers_per_row: int = 1
    by_answer: dict[str, list[float]] = field(default_factory=dict)  # by row; empty in a file that has only the means

    @property
    def rows(self) -> list[str]:
        return list(self.by_prompt | self.failed)


@dataclass(frozen=True)
class ModelScores:
    name: str  # base, a teacher's name, or global_step_N
    is_teacher: bool
    sources: dict[str, SourceScores]
    metrics: dict[str, float]  # verl's
    last_failure: str | None = None  # of a reward

    @property
    def failures(self) -> int:
        return sum(sum(found.failed.values()) for found in self.sources.values())

    @property
    def is_checkpoint(self) -> bool:
        return not self.is_teacher and self.name != BASE


@dataclass(frozen=True)
class AnswerFit:
    """One teacher on one answer of the untrained student."""

    row: str
    score: float | None
    tokens: int
    # Means over those tokens, named as in training.
    topk_reverse_kl: float
    overlap_ratio: float
    student_mass: float
    teacher_mass: float
    sampled_reverse_kl: float


FIT_MEANS = tuple(each.name for each in fields(AnswerFit))[3:]


@dataclass(frozen=True)
class TeacherFit:
    name: str
    topk: int
    temperature: float
    by_bytes: bool = False
    sources: dict[str, list[AnswerFit]] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)  # answers, by the reason
    failure: str | None = None  # why it read none


@dataclass(frozen=True)
class Evaluation:
    settings: dict[str, Any]
    models: list[ModelScores] = field(default_factory=list)
    time: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="microseconds"))
    # For each row that repeats a prompt, the first row with it. None in a file that does not say.
    first_copies: dict[str, str] | None = None
    fits: list[TeacherFit] = field(default_factory=list)

    def save(self, run_folder: Path) -> Path:
        path = run_folder / SCORES_FOLDER / f"{self.time.partition('+')[0].replace(':', '-')}.json"
        write_versioned(path, asdict(self))
        return path

    @property
    def sources(self) -> list[str]:
        return sorted({source for model in self.models for source in model.sources})

    @property
    def is_greedy(self) -> bool:
        return self.settings.get(f"{SAMPLING}.temperature") == 0 or self.settings.get(f"{SAMPLING}.top_k") == 1

    @property
    def sampling(self) -> str:
        count, temperature = (self.settings[f"{SAMPLING}.{key}"] for key in ("n", "temperature"))
        how = f"at temperature {temperature:g}" if temperature else "greedy"
        longest = self.settings["data.max_response_length"]
        return f"{count:,} answer{'s' * (count > 1)} for each prompt, {how}, of up to {longest:,} tokens"


def evaluations_in(run_folder: Path) -> list[Evaluation]:
    """The latest comes last."""
    paths = sorted((run_folder / SCORES_FOLDER).glob("[0-9]*.json"))
    return [read_versioned(path, Evaluation, "the report then lacks that evaluation") for path in paths]


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    teachers = select(config, "distillation.teacher_models") or {}
    named = [f"distillation.teacher_models.{name}.model_path" for name in teachers]
    return hide_secrets({key: select(config, key) for key in (*_SETTINGS, *named)})


def select(value: Any, key: str) -> Any:
    """A dotted key of a stored config, or None."""
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value
