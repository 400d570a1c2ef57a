"""All that the trainer and its workers need to know of a run."""

from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from verl_opd.config.lookups import is_megatron
from verl_opd.config.objective import Objective, objective_of
from verl_opd.config.passes import old_log_prob_pass, trains_on_whole_batches
from verl_opd.config.teachers import Teacher, teachers_of
from verl_opd.core.comparison import SamplingSpec
from verl_opd.core.symbols import SharedVocabulary

CORRECTION_KEYS = ("rollout_is", "rollout_is_threshold", "rollout_rs", "rollout_rs_threshold")


@dataclass(frozen=True)
class ModelSummary:
    """What the launch learnt from a model's files. It travels to the workers in `verl_opd.facts`."""

    vocab_size: int
    stop_ids: list[int]
    dropout: bool = False
    logit_free_blocker: str | None = None  # why the logits are more than hidden states times a weight
    server: dict[str, str] | None = None  # what the probe of a URL found
    layers: int = 0
    experts: int = 0


@dataclass(frozen=True)
class RunSpec:
    objective: Objective
    sampling: SamplingSpec
    vocabulary: SharedVocabulary
    student: ModelSummary
    teachers: tuple[Teacher, ...]
    teacher_models: tuple[ModelSummary, ...]
    logit_free: bool  # wherever a model's head allows it
    runs_old_log_prob_pass: bool
    bypass_mode: bool
    whole_batches: bool
    rollout_correction: dict[str, Any]
    sequence_error_threshold: float | None
    max_response_length: int

    def without_loss(self) -> "RunSpec":
        """For a pass that wants only the diagnostics."""
        return replace(self, objective=replace(self.objective, divergence=None))


def spec_of(config: Any) -> RunSpec:
    """For a config that has been through the guards."""
    facts: Any = OmegaConf.to_container(config.verl_opd.facts)
    student = ModelSummary(**facts["student"])
    teachers = teachers_of(config)
    teacher_models = tuple(ModelSummary(**facts["teachers"][teacher.name]) for teacher in teachers)
    models = (student, *teacher_models)
    # Greedy rollouts have no distribution of their own.
    temperature = config.actor_rollout_ref.rollout.temperature or 1.0
    correction = config.algorithm.rollout_correction
    merge = config.distillation.merge_stop_tokens
    size = min(model.vocab_size for model in models)
    stop_ids = {token for model in (models if merge else [student]) for token in model.stop_ids if token < size}
    return RunSpec(
        objective=objective_of(config),
        sampling=SamplingSpec(temperature, student.vocab_size),
        vocabulary=SharedVocabulary(
            size=size,
            stop_ids=tuple(sorted(stop_ids)),
            merge_stops=merge,
            # Servers return untempered log-probs.
            temperature=temperature if all(teacher.in_trainer for teacher in teachers) else 1.0,
        ),
        student=student,
        teachers=teachers,
        teacher_models=teacher_models,
        logit_free=config.distillation.distillation_loss.logit_free is not False and not is_megatron(config),
        runs_old_log_prob_pass=old_log_prob_pass(config, student.dropout)[0],
        bypass_mode=correction.bypass_mode,
        whole_batches=trains_on_whole_batches(config),
        rollout_correction={key: correction[key] for key in CORRECTION_KEYS},
        sequence_error_threshold=config.algorithm.seq_logprob_error_threshold,
        max_response_length=config.actor_rollout_ref.rollout.response_length,
    )
