"""All that the trainer and its workers need to know of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.given import GivenAnswers, given_answers_of
from verl_opd.config.horizon import HorizonSpec, horizon_of
from verl_opd.config.lookups import TEACHER_KL_METRIC, uses_lora, uses_openenv
from verl_opd.config.objective import Objective, objective_of
from verl_opd.config.passes import Batching, batching_of, old_log_prob_pass, tail_reads_sampler
from verl_opd.config.schema.keys import Settings, typed_settings
from verl_opd.config.teachers import Teacher, compared_temperature, teachers_of
from verl_opd.core.comparison import SamplingSpec
from verl_opd.core.symbols import SharedVocabulary
from verl_opd.runs.resume import Checkpoint
from verl_opd.teachers.client import Limits

CORRECTION_KEYS = ("rollout_is", "rollout_is_threshold", "rollout_rs", "rollout_rs_threshold")
# At k=64 their replies take 1.3 GB, and vLLM's slowest route builds them in under three minutes.
_TOKENS_IN_FLIGHT, _AT_TOPK = 262_144, 64


@dataclass(frozen=True)
class ModelSummary:
    """What the launch learnt from a model's files. It travels to the workers in `verl_opd.facts`."""

    vocab_size: int
    stop_ids: list[int]
    dropout: bool = False
    logit_free_blocker: str | None = None  # why the logits are more than hidden states times a weight
    server: dict[str, Any] | None = None  # what the probe of a URL found
    most_tokens: int | None = None  # that a teacher can score, of prompt and response together
    reads_own_template: bool = False  # what a teacher's `chat_template=auto` means
    learnable_stop_ids: list[int] = field(default_factory=list)  # of a student whose head is frozen
    layers: int = 0
    experts: int = 0
    files_are_checked: bool = False
    # Of a model on FSDP; see `models.trial`.
    attention: str | None = None
    why_attention: str | None = None
    packing: str | None = None
    why_packing: str | None = None
    # Of a teacher that is compared by bytes. It reads the first of its `stop_ids` where the student stops.
    by_bytes: bool = False
    students_stop_ids: list[int] = field(default_factory=list)
    # If it writes tool calls otherwise than the student: the student's and its own `alignment.calls.Opener`.
    call_openers: list[dict[str, Any]] = field(default_factory=list)
    # Of a model that can see.
    position_rows: int = 1
    image_token_id: int | None = None
    is_shown_images: bool = False  # by the data
    reads_own_images: bool = False  # its processor is not the student's


@dataclass(frozen=True)
class EnvironmentSpec:
    url: str
    app: str | None
    reset_key: str
    action_fn: str | None
    observation_fn: str | None
    max_turns: int
    max_turn_tokens: int | None
    max_sessions: int  # of one agent worker
    timeout: float
    show_errors: bool
    headers_from_env: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class KeepBest:
    count: int
    metric: str
    lowest: bool


@dataclass(frozen=True)
class Resume:
    checkpoint: Checkpoint
    data_is_new: bool


@dataclass(frozen=True)
class RunSpec:
    settings: Settings  # every key of ours, as the guards left it
    objective: Objective
    given: GivenAnswers | None
    horizon: HorizonSpec | None
    sampling: SamplingSpec
    vocabulary: SharedVocabulary  # of the ids that are compared, as the student sees it
    student: ModelSummary
    teachers: tuple[Teacher, ...]
    teacher_models: tuple[ModelSummary, ...]
    logit_free: bool  # wherever a model's head allows it
    head_kernel: str
    runs_old_log_prob_pass: bool
    bypass_mode: bool
    tail_reads_sampler: bool
    batching: Batching
    rollout_correction: dict[str, Any]
    sequence_error_threshold: float | None
    max_response_length: int
    student_has_adapter: bool
    teacher_key: str  # the column that chooses a row's teachers
    teacher_limits: Limits  # of one agent worker, for each server
    max_failed_share: float
    max_outage_seconds: float
    environment: EnvironmentSpec | None
    keep_best: KeepBest | None
    keep_latest: dict[str, int]  # checkpoints, by role
    max_steps_without_learning: int | None
    resume: Resume | None
    run_folder: Path
    evaluation_folder: Path | None  # where `val_only` keeps its records
    launch_marker: Path | None
    seed: int
    is_selftest: bool  # the run writes down its answers and devices, to be checked

    def vocabulary_of(self, teacher: int) -> SharedVocabulary:
        summary = self.teacher_models[teacher]
        if summary.by_bytes:
            return SharedVocabulary(
                summary.vocab_size, tuple(summary.stop_ids), merge_stops=True, model_size=summary.vocab_size
            )
        return replace(self.vocabulary, model_size=summary.vocab_size)

    @property
    def seats(self) -> range:
        """A run with no teacher has one, which stays empty."""
        return range(1 + max((teacher.seat for teacher in self.teachers), default=0))

    def seated(self, seat: int) -> dict[int, Teacher]:
        return {index: teacher for index, teacher in enumerate(self.teachers) if teacher.seat == seat}

    def teacher_named(self, name: str) -> Teacher:
        return next(teacher for teacher in self.teachers if teacher.name == name)

    @property
    def byte_teachers(self) -> list[int]:
        return [index for index, teacher in enumerate(self.teachers) if teacher.by_bytes]

    @property
    def chosen_id_teachers(self) -> list[int]:
        return [index for index, teacher in enumerate(self.teachers) if self.objective.asks_for_chosen_ids(teacher)]

    @property
    def dedicated_teachers(self) -> list[int]:
        return [index for index, teacher in enumerate(self.teachers) if teacher.placement.is_dedicated]

    @property
    def old_policy_is_recomputed(self) -> bool:
        """In bypass mode the pass may run for the objective's sake, and the old policy is still the sampler."""
        return self.runs_old_log_prob_pass and not self.bypass_mode

    @property
    def has_prompt_fn(self) -> bool:
        return any(teacher.prompt_spec.prompt_fn for teacher in self.teachers)

    @property
    def keeps_untaught_rows(self) -> bool:
        """Whether a row may have no teacher and still learn, from its reward or its given answer."""
        from_given = bool(self.teachers and self.given and self.given.learn_untaught)
        return from_given or (self.objective.task_rewards and self.has_prompt_fn)

    @property
    def teachers_are_logit_free(self) -> bool:
        return self.logit_free or any(map(self.objective.reads_states_of, self.teachers))


def spec_of(config: DictConfig) -> RunSpec:
    """For a config that has been through the guards."""
    return spec_from(config, objective_of(config), teachers_of(config))


def spec_from(config: DictConfig, objective: Objective, teachers: tuple[Teacher, ...]) -> RunSpec:
    facts: Any = OmegaConf.to_container(config.verl_opd.facts)
    student = ModelSummary(**facts["student"])
    teacher_models = tuple(ModelSummary(**facts["teachers"][teacher.name]) for teacher in teachers)
    # Greedy rollouts have no distribution of their own.
    temperature = config.actor_rollout_ref.rollout.temperature or 1.0
    correction = config.algorithm.rollout_correction
    folder, marker = Path(config.trainer.default_local_dir), config.verl_opd.get("launch_marker")
    evaluation = config.verl_opd.get("evaluation_dir")
    return RunSpec(
        settings=typed_settings(config),
        objective=objective,
        given=given_answers_of(config, objective),
        horizon=horizon_of(config),
        sampling=SamplingSpec(temperature, student.vocab_size),
        vocabulary=shared_vocabulary(config, student, teacher_models, teachers),
        student=student,
        teachers=teachers,
        teacher_models=teacher_models,
        logit_free=config.distillation.distillation_loss.logit_free is not False,
        head_kernel=config.distillation.distillation_loss.head_kernel,
        runs_old_log_prob_pass=old_log_prob_pass(config, objective, student.dropout)[0],
        bypass_mode=correction.bypass_mode,
        tail_reads_sampler=tail_reads_sampler(config, objective, student.dropout),
        batching=batching_of(config, objective),
        rollout_correction={key: correction[key] for key in CORRECTION_KEYS},
        sequence_error_threshold=config.algorithm.seq_logprob_error_threshold,
        max_response_length=config.actor_rollout_ref.rollout.response_length,
        student_has_adapter=uses_lora(config),
        teacher_key=config.distillation.teacher_key,
        teacher_limits=teacher_limits_of(config),
        max_failed_share=config.distillation.teacher_requests.max_failed_share,
        max_outage_seconds=config.trainer.max_outage_seconds,
        environment=environment_of(config) if uses_openenv(config) else None,
        keep_best=keep_best_of(config),
        keep_latest=_keep_latest_of(config),
        max_steps_without_learning=config.trainer.max_steps_without_learning,
        resume=resume_of(config),
        run_folder=folder,
        evaluation_folder=evaluation and folder / evaluation,
        launch_marker=marker and folder / marker,
        seed=config.data.seed or 0,
        is_selftest=config.verl_opd.get("selftest", False),
    )


def shared_vocabulary(
    config: DictConfig, student: ModelSummary, teacher_models: Sequence[ModelSummary], teachers: tuple[Teacher, ...]
) -> SharedVocabulary:
    models = (student, *(model for model in teacher_models if not model.by_bytes))
    merge = config.distillation.merge_stop_tokens
    stop_ids = {token for model in (models if merge else [student]) for token in model.stop_ids}
    stop_ids |= {token for model in teacher_models for token in model.students_stop_ids}
    return SharedVocabulary(
        size=min(model.vocab_size for model in models),
        stop_ids=tuple(sorted(stop_ids)),
        merge_stops=merge and bool(teachers),
        temperature=compared_temperature(config, teachers),
        model_size=student.vocab_size,
    )


def environment_of(config: DictConfig) -> EnvironmentSpec:
    keys = {key.name: config.openenv[key.name] for key in fields(EnvironmentSpec)}
    keys["max_sessions"] //= config.actor_rollout_ref.rollout.agent.num_workers
    keys["headers_from_env"] = tuple(keys["headers_from_env"].items())
    return EnvironmentSpec(**keys)


def resume_of(config: DictConfig) -> Resume | None:
    """What the guards have planned."""
    trainer, planned = config.trainer, config.verl_opd.get("resume")
    if not planned:
        return None
    in_run_folder = Path(trainer.default_local_dir) / f"global_step_{planned.step}"
    path = Path(trainer.resume_from_path) if trainer.resume_mode == "resume_path" else in_run_folder
    return Resume(Checkpoint(path), planned.data_is_new)


def _keep_latest_of(config: DictConfig) -> dict[str, int]:
    trainer = config.trainer
    counts = {role: trainer[f"max_{role}_ckpt_to_keep"] or 0 for role in ("actor", "critic")}
    return {role: count for role, count in counts.items() if count > 0}


def teacher_limits_of(config: DictConfig) -> Limits:
    requests, workers = config.distillation.teacher_requests, config.actor_rollout_ref.rollout.agent.num_workers
    topk = max(_AT_TOPK, config.distillation.distillation_loss.topk)
    tokens = requests.max_tokens_in_flight or _TOKENS_IN_FLIGHT * _AT_TOPK / topk
    return Limits(max(1, requests.max_concurrency // workers), tokens / workers, requests.timeout, requests.retries)


def keep_best_of(config: DictConfig) -> KeepBest | None:
    keep = config.trainer.keep_best
    lowest = keep.mode == "min" or (keep.mode == "auto" and keep.metric == TEACHER_KL_METRIC)
    return KeepBest(keep.count, keep.metric, lowest) if keep.count else None
