"""What the rules know beyond the config: the models' files and the data."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.findings import MODEL, Caution, Findings, Refusal, Rewrite
from verl_opd.config.model_files import ModelFiles
from verl_opd.config.teachers import teachers_of
from verl_opd.errors import first_line
from verl_opd.models.adapters import CONFIG_FILE
from verl_opd.models.trial import Trial

_STUDENT_FILE_KEYS = (
    "path",
    "hf_config_path",
    "tokenizer_path",
    "trust_remote_code",
    "external_lib",
    "override_config",
)


@dataclass(frozen=True)
class Registries:
    """The names in verl's three registries."""

    estimators: tuple[str, ...] = ()
    policy_losses: tuple[str, ...] = ()
    added_losses: dict[str, str] = field(default_factory=dict)  # the user's distillation losses: topk or estimator


class Inspector(Protocol):
    """The questions that only verl can answer."""

    verl_version: str

    def load_registries(self, external_lib: Any) -> Registries: ...
    def local_copy(self, path: str) -> str: ...
    def read_model(self, model: dict[str, Any]) -> ModelFiles: ...
    def try_model(self, files: ModelFiles, attention: str, longest: int) -> Trial: ...
    def read_prompts(self, files: Any, data_config: Any, student: ModelFiles, is_train: bool) -> Any: ...
    def is_stock(self, dataset: Any) -> bool: ...
    def count_short_enough(self, dataset: Any, enough: int) -> int: ...
    def rows_that_fit(self, dataset: Any, filters: bool) -> list[dict[str, Any]]: ...
    def has_builtin_reward(self, data_source: str) -> bool: ...
    def load_reward_function(self, config: DictConfig) -> Any: ...
    def reward_call_problem(self, config: DictConfig, loaded: Any) -> str | None: ...
    def loggers(self) -> list[str]: ...
    def run_verl_checks(self, config: DictConfig) -> None: ...


@dataclass
class Facts:
    """Whatever could not be read has been refused, and is missing here."""

    inspector: Inspector
    launching: bool  # False for `verl-opd check`, which may run on a machine unlike the cluster's
    registries: Registries = field(default_factory=Registries)
    student: ModelFiles | None = None
    teachers: dict[str, ModelFiles] = field(default_factory=dict)
    datasets: dict[str, Any] = field(default_factory=dict)  # by `data.train_files` and `data.val_files`
    tokenizer_differences: dict[str, str | None] = field(default_factory=dict)  # by teacher, if bytes are compared
    with_the_students_tokens: set[str] = field(default_factory=set)  # teachers by bytes, whose ids alone differ
    unloadable_prompt_fns: set[str] = field(default_factory=set)
    # By teacher, the tokens of its longest own prompt: without the answers that it quotes, and with them.
    teacher_prompt_lengths: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def tables(self) -> dict[str, Any]:
        """The rows behind each data set, unless a custom class hides or changes them."""
        return {key: dataset.dataframe for key, dataset in self.datasets.items() if self.inspector.is_stock(dataset)}

    @property
    def has_dropout(self) -> bool:
        return bool(self.student and self.student.summary.dropout)

    def refusal_at_launch(self, text: str) -> Refusal | Caution:
        return Refusal(text) if self.launching else Caution(text)


def read_registries(config: DictConfig, facts: Facts) -> Findings:
    libraries = config.actor_rollout_ref.model.external_lib
    try:
        facts.registries = facts.inspector.load_registries(libraries)
    except Exception as error:
        yield Refusal(
            f"{MODEL}.external_lib={libraries} cannot be imported ({type(error).__name__}: {first_line(error)}). "
            "Set it to the name of a module on every node's Python path."
        )
        yield Rewrite(f"{MODEL}.external_lib", None, None)
        facts.registries = facts.inspector.load_registries(None)


def read_models(config: DictConfig, facts: Facts) -> Findings:
    model: Any = OmegaConf.to_container(config.actor_rollout_ref.model, resolve=True)
    facts.student = yield from _read_model(f"{MODEL}.path", {key: model[key] for key in _STUDENT_FILE_KEYS}, facts)
    for teacher in teachers_of(config):
        files = facts.student
        if not teacher.placement.is_student:
            source = {"path": teacher.model_path, "trust_remote_code": model["trust_remote_code"]}
            files = yield from _read_model(
                teacher.setting("model_path"), source, facts, not teacher.placement.is_external
            )
        if files:
            facts.teachers[teacher.name] = files


def _read_model(key: str, source: dict[str, Any], facts: Facts, needs_weights: bool = True) -> Any:
    path, remedy = source["path"], f"Set {key} to a model's folder or its name on the Hugging Face hub."
    if not path:
        yield Refusal(
            f"{key} is not set. {remedy}" + ("" if needs_weights else " Only its tokenizer and config are read.")
        )
        return None
    if str(path).startswith(("/", ".", "~")) and not os.path.isdir(path):
        yield Refusal(f"{key}={path} is not a folder. {remedy}")
        return None
    if os.path.exists(os.path.join(path, CONFIG_FILE)) and not os.path.exists(os.path.join(path, "config.json")):
        adapter_key = (
            f"{MODEL}.lora_adapter_path" if key.startswith(MODEL) else key.replace("model_path", "adapter_path")
        )
        yield Refusal(f"{key}={path} is an adapter. Set {key} to its base model, and {adapter_key}={path}.")
        return None
    try:
        return facts.inspector.read_model(source)
    except Exception as error:
        yield Refusal(f"{key}={path} cannot be read ({first_line(error)}). {remedy}")
        return None


def read_data(config: DictConfig, facts: Facts) -> Findings:
    for key in ("data.train_files", "data.val_files"):
        files = OmegaConf.select(config, key)
        remedy = f"Set {key} to a file that `verl-opd prepare` has written."
        if not files:
            if key == "data.train_files":
                yield Refusal(f"{key} is not set. {remedy}")
            continue
        paths = [str(path) for path in (files if OmegaConf.is_list(files) else [files])]
        missing = [
            path for path in paths if not (_is_remote_or_pattern(path) or os.path.exists(os.path.expanduser(path)))
        ]
        if missing and not config.data.custom_cls.path:
            yield Refusal(f"{key} names {', '.join(missing)}, which does not exist. {remedy}")
        elif facts.student:
            try:
                facts.datasets[key] = facts.inspector.read_prompts(files, config.data, facts.student, "train" in key)
            except Exception as error:
                yield Refusal(f"{key}={files} cannot be read ({first_line(error)}). {remedy}")


def _is_remote_or_pattern(path: str) -> bool:
    return "://" in path or any(character in path for character in "*?[")


def store_model_summaries(config: DictConfig, facts: Facts) -> Findings:
    if facts.student:
        teachers = {name: asdict(files.summary) for name, files in facts.teachers.items()}
        yield Rewrite("verl_opd.facts", {"student": asdict(facts.student.summary), "teachers": teachers}, None)
