"""What the rules know beyond the config. Each entry is filled in once, by the phase that its comment names."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.findings import ROLLOUT, Caution, Refusal
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.objective import Objective, RegisteredLoss
from verl_opd.config.teachers import Teacher
from verl_opd.models.adapters import Adapter
from verl_opd.models.trial import Trial
from verl_opd.runs.resume import Checkpoint, Origin
from verl_opd.teachers.images import Sight
from verl_opd.teachers.prompts import SUCCESSFUL_SIBLING
from verl_opd.teachers.trials import ImageTrial


@dataclass(frozen=True)
class Registries:
    """The names in verl's three registries."""

    estimators: tuple[str, ...] = ()
    policy_losses: tuple[str, ...] = ()
    added_losses: dict[str, RegisteredLoss] = field(default_factory=dict)  # the user's distillation losses


@dataclass(frozen=True)
class PromptCount:
    """The run tokenizes every prompt again, so the guards stop once they have seen enough."""

    seen: int
    fitting: int  # of those, not beyond `data.max_prompt_length`
    failed: dict[int, str] = field(default_factory=dict)  # by row, why the template makes no prompt of it


class Inspector(Protocol):
    """The questions that only verl can answer."""

    def breach_of_contract(self, config: DictConfig) -> str | None: ...
    def untested_verl(self) -> str | None: ...
    def verls_defaults(self, for_megatron: bool) -> dict[str, Any]: ...
    def fields_of(self, target: str) -> frozenset[str] | None: ...
    def load_registries(self, external_lib: Any) -> Registries: ...
    def local_copy(self, path: str) -> str: ...
    def read_model(self, model: dict[str, Any]) -> ModelFiles: ...
    def try_model(self, files: ModelFiles, attention: str, longest: int) -> Trial: ...
    def read_prompts(self, files: Any, data_config: Any, student: ModelFiles, is_train: bool) -> Any: ...
    def is_stock(self, dataset: Any) -> bool: ...
    def count_short_enough(self, config: DictConfig, dataset: Any, is_train: bool, enough: int) -> PromptCount: ...
    def rows_that_fit(self, config: DictConfig, dataset: Any) -> list[dict[str, Any]]: ...
    def has_builtin_reward(self, data_source: str) -> bool: ...
    def load_reward_function(self, config: DictConfig) -> Any: ...
    def reward_call_problem(self, config: DictConfig, loaded: Any) -> str | None: ...
    def loggers(self) -> list[str]: ...
    def run_verl_checks(self, config: DictConfig, needs_reference: bool) -> None: ...


@dataclass
class Facts:
    """Whatever could not be read has been refused, and is missing here."""

    inspector: Inspector
    launching: bool  # False for `verl-opd check`, which may run on a machine unlike the cluster's
    asked: DictConfig  # as the user composed it; no rule changes it
    runs_the_student: bool = True  # False for `verl-opd generate`

    # Read from the config.
    registries: Registries = field(default_factory=Registries)
    registered_loss: RegisteredLoss = None
    objective: Objective = field(init=False)

    # Learnt.
    student: ModelFiles | None = None
    students_adapter: Adapter | None = None
    continued_adapter: Any = None  # peft's config of `lora_adapter_path`
    borrowed_template: tuple[str, str] | None = None  # the key of the student's model that gives it one, and its value
    teacher_files: dict[str, ModelFiles] = field(default_factory=dict)
    teachers: tuple[Teacher, ...] = ()
    checkpoint: Checkpoint | None = None  # the one that the launch goes on from
    origin: Origin | None = None  # the launch that wrote it
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    datasets: dict[str, Any] = field(default_factory=dict)  # by `data.train_files` and `data.val_files`
    prompt_counts: dict[str, PromptCount] = field(default_factory=dict)  # likewise
    rows_with_given_calls: set[int] | None = None  # of the training files, once a rule has asked
    column_values: dict[str, list[float]] = field(default_factory=dict)  # a few of each that a function reads
    one_sided_tokens: dict[str, list[str]] = field(default_factory=dict)  # by teacher: added to only one tokenizer
    tokenizer_differences: dict[str, str | None] = field(default_factory=dict)  # by teacher, if bytes are compared
    with_the_students_tokens: set[str] = field(default_factory=set)  # teachers by bytes, whose ids alone differ
    image_trials: dict[str, ImageTrial] = field(default_factory=dict)  # by teacher, if its server is sent images
    unloadable_prompt_fns: set[str] = field(default_factory=set)
    # By teacher, the tokens of its longest own prompt: without the answers that it quotes, and with them.
    teacher_prompt_lengths: dict[str, tuple[int, int]] = field(default_factory=dict)

    # Decided.
    tail: str | None = None
    resume: dict[str, Any] | None = None

    @property
    def typed_keys(self) -> set[str]:
        """Those of the command line, and of the commands that a stored config came from."""
        return set(self.asked.verl_opd.get("typed") or ())

    def is_left_at(self, key: str, default: Any) -> bool:
        """Whether the user has not chosen it, on the command line or in a config."""
        return key not in self.typed_keys and OmegaConf.select(self.asked, key) == default

    @property
    def tables(self) -> dict[str, Any]:
        """The rows behind each data set, unless a custom class hides or changes them."""
        return {key: dataset.dataframe for key, dataset in self.datasets.items() if self.inspector.is_stock(dataset)}

    @property
    def has_dropout(self) -> bool:
        return bool(self.student and self.student.summary.dropout)

    def steps_of_the_run(self, config: DictConfig) -> int | None:
        dataset, trainer = self.datasets.get("data.train_files", ()), config.trainer
        by_epochs = len(dataset) // config.data.train_batch_size * trainer.total_epochs
        return min(filter(None, (trainer.total_training_steps, by_epochs)), default=None)

    def prompt_reads_rewards(self, teacher: Teacher) -> bool:
        spec = teacher.prompt_spec
        return spec.prompt_fn not in self.unloadable_prompt_fns and (
            spec.prompt_fn == SUCCESSFUL_SIBLING or spec.reads_answer
        )

    def has_column(self, *names: str | None) -> bool:
        return any({*names} & set(table.column_names) for table in self.tables.values())

    def has_media(self, config: DictConfig) -> bool:
        return self.has_column(config.data.image_key, config.data.video_key, config.data.audio_key)

    @property
    def may_hide_columns(self) -> bool:
        """A custom data set does not show them."""
        return len(self.tables) < len(self.datasets)

    @property
    def may_hide_media(self) -> bool:
        return bool(self.student and self.student.processor) and self.may_hide_columns

    def sight_of(self, files: ModelFiles, config: DictConfig) -> Sight:
        return Sight(files.processor, next(map(type, self.datasets.values()), None), config.data)

    def teachers_with_files(self) -> Iterator[tuple[Teacher, ModelFiles, ModelFiles]]:
        """Each teacher whose files could be read, with them and the student's."""
        for teacher in self.teachers:
            if self.student and teacher.name in self.teacher_files:
                yield teacher, self.teacher_files[teacher.name], self.student

    def engines(self, config: DictConfig) -> dict[str, Any]:
        """The section of each rollout engine that the command starts, by its key."""
        pooled = [teacher for teacher in self.teachers if teacher.placement.in_pool]
        engines = {
            each.setting("inference"): config.distillation.teacher_models[each.name].inference for each in pooled
        }
        if self.runs_the_student or any(teacher.placement.on_engine for teacher in self.teachers):
            return {ROLLOUT: config.actor_rollout_ref.rollout} | engines
        return engines

    def refusal_at_launch(self, text: str) -> Refusal | Caution:
        return Refusal(text) if self.launching else Caution(text)
