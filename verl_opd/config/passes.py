"""How a batch becomes gradient steps, and whether the old-log-prob pass has to run."""

import math
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.given import given_answers_of
from verl_opd.config.lookups import TRAINER_PREFIX, is_megatron, uses_lora
from verl_opd.config.objective import Objective
from verl_opd.objectives.needs import Input


@dataclass(frozen=True)
class Reason:
    """Why a choice cannot be made, such as to skip the old-log-prob pass, and what to set so that it can."""

    cause: str
    remedy: str


def model_parallel_size(config: DictConfig) -> int:
    """How many devices work on the same rows."""
    if not is_megatron(config):
        return sequence_parallel_size(config)
    parallelism = config.actor_rollout_ref.actor.megatron
    return int(
        parallelism.tensor_model_parallel_size
        * parallelism.pipeline_model_parallel_size
        * parallelism.context_parallel_size
    )


def data_parallel_size(config: DictConfig) -> int:
    return int(config.trainer.n_gpus_per_node * config.trainer.nnodes // model_parallel_size(config))


def sequence_parallel_size(config: DictConfig) -> int:
    return 1 if is_megatron(config) else sequence_shards(config.actor_rollout_ref.actor)


def sequence_shards(actor: Any) -> int:
    """How many devices share the tokens of one sequence."""
    if "megatron" in actor:
        return int(actor.megatron.context_parallel_size)
    return int(max(actor.ulysses_sequence_parallel_size, actor.fsdp_config.ulysses_sequence_parallel_size))


def micro_batch_group(actor: Any) -> int:
    """Megatron's interleaved pipeline takes its micro-batches in whole groups of this size."""
    if "megatron" not in actor or (actor.megatron.virtual_pipeline_model_parallel_size or 1) == 1:
        return 1
    chosen = actor.megatron.override_transformer_config.get("microbatch_group_size_per_vp_stage")
    return int(chosen or actor.megatron.pipeline_model_parallel_size)


def mini_batches_per_step(config: DictConfig) -> int:
    return int(-(-config.data.train_batch_size // config.actor_rollout_ref.actor.ppo_mini_batch_size))


def trains_on_whole_batches(config: DictConfig) -> bool:
    """Whether each batch that leaves the replay buffer is one mini-batch, however many rows its episodes have."""
    return config.trainer.v1.trainer_mode == "separate_async" or mini_batches_per_step(config) == 1


def corrects_rollouts(config: DictConfig) -> bool:
    correction = config.algorithm.rollout_correction
    return bool(correction.rollout_is or correction.rollout_rs or config.algorithm.seq_logprob_error_threshold)


def reasons_of_other_features(config: DictConfig) -> list[Reason]:
    """Features that read the old log-probs outside the loss."""
    actor, correction = config.actor_rollout_ref.actor, config.algorithm.rollout_correction
    reasons = []
    if config.algorithm.use_kl_in_reward:
        cause = "algorithm.use_kl_in_reward=true reads the old log-probs"
        reasons.append(Reason(cause, "algorithm.use_kl_in_reward=false"))
    if correction.rollout_is and correction.rollout_is_batch_normalize:
        key = "algorithm.rollout_correction.rollout_is_batch_normalize"
        reasons.append(Reason(f"{key}=true needs the whole batch's weights before the update", f"{key}=false"))
    if is_megatron(config) and actor.megatron.router_replay.mode == "R2":
        key = "actor_rollout_ref.actor.megatron.router_replay.mode"
        reasons.append(Reason(f"{key}=R2 records its routes in that pass", f"{key}=disabled"))
    return reasons


def reasons_ratio_is_not_one(config: DictConfig, dropout: bool) -> list[Reason]:
    actor, prompts = config.actor_rollout_ref.actor, config.data.train_batch_size
    reasons = []
    if mini_batches_per_step(config) > 1:
        key = "actor_rollout_ref.actor.ppo_mini_batch_size"
        cause = f"data.train_batch_size={prompts} and {key}={actor.ppo_mini_batch_size} make"
        reasons.append(Reason(f"{cause} {mini_batches_per_step(config)} updates per batch", f"{key}={prompts}"))
    if actor.ppo_epochs > 1:
        key = "actor_rollout_ref.actor.ppo_epochs"
        reasons.append(Reason(f"{key}={actor.ppo_epochs} makes several updates per batch", f"{key}=1"))
    if dropout:
        cause = "the student (actor_rollout_ref.model.path) has dropout, so two passes differ"
        where = "actor.megatron.override_transformer_config" if is_megatron(config) else "model.override_config"
        adapter = " and model.lora.dropout" if is_megatron(config) and uses_lora(config) else ""
        if config.actor_rollout_ref.model.lora_adapter_path:
            adapter = " and lora_dropout in its adapter_config.json"
        reasons.append(Reason(cause, f"its dropout to 0 in actor_rollout_ref.{where}{adapter}"))
    return reasons


def samples_are_stale(config: DictConfig, dropout: bool) -> bool:
    """Whether an update may see answers that another policy than its own has sampled."""
    is_async = config.trainer.v1.trainer_mode.removeprefix(TRAINER_PREFIX) != "sync"
    is_bypassed = config.algorithm.rollout_correction.bypass_mode
    is_quantized = config.actor_rollout_ref.rollout.quantization
    return bool(is_async or is_bypassed or is_quantized or reasons_ratio_is_not_one(config, dropout))


def tail_reads_sampler(config: DictConfig, objective: Objective, dropout: bool) -> bool:
    return objective.has_sampled_tail and samples_are_stale(config, dropout)


def old_log_prob_pass(config: DictConfig, objective: Objective, dropout: bool) -> tuple[bool, str]:
    """Whether the pass runs, and why."""
    differences = reasons_ratio_is_not_one(config, dropout)
    need = objective.need_of(Input.OLD_LOG_PROBS)
    if config.algorithm.rollout_correction.bypass_mode:
        if need and differences:
            return True, f"{differences[0].cause}, and {need}; the policy loss takes the sampler's (bypass_mode)"
        return False, "bypass_mode takes the sampler's log-probs instead"
    if config.algorithm.force_on_policy_ratio is False:
        return True, "algorithm.force_on_policy_ratio=false"
    if reasons := reasons_of_other_features(config):
        return True, reasons[0].cause
    if not (need or objective.has_policy_loss or objective.loss_as_advantage or corrects_rollouts(config)):
        return False, "a direct loss never reads it"
    if differences:
        return True, differences[0].cause + (f", and {need}" if need else "")
    return False, "with one update per batch the ratio is exactly 1"


def field_needing_a_pass(objective: Objective, has_byte_teachers: bool, has_old_log_probs: bool) -> str | None:
    """The first field of a function of the whole batch for which the student must read the batch before the update.

    Most can be taken from the old-log-prob pass instead, if that has run.
    """
    with_teacher_term = ["advantage"] if objective.teacher_term else []
    kinds = ["divergence"]
    if has_byte_teachers:  # their target leans on the student
        kinds += ["teacher_log_prob", *with_teacher_term]
    if not has_old_log_probs:
        kinds += ["log_prob", "old_log_prob", "entropy", *with_teacher_term]
    fields = ((function, *named) for function in objective.batch_functions for named in function.fields.items())
    return next((f"the field {name} of {function}" for function, name, field in fields if field.kind in kinds), None)


@dataclass(frozen=True)
class Batching:
    updates: int | None  # of each batch, however many rows it has; None: verl counts them from its rows
    has_several_updates: bool  # in a step
    rows_multiple: int  # every pass can divide a batch of this many rows among its ranks and micro-batches
    training_samples: int  # for each prompt
    validation_samples: int


def batching_of(config: DictConfig, objective: Objective) -> Batching:
    section = config.actor_rollout_ref
    actor, rollout = section.actor, section.rollout
    multiple = data_parallel_size(config) * micro_batch_group(actor)
    if not actor.use_dynamic_bsz:
        scoring = (side.log_prob_micro_batch_size_per_gpu or 1 for side in (rollout, section.ref))
        multiple *= math.lcm(actor.ppo_micro_batch_size_per_gpu, *scoring)
    # A given answer is one row where verl expects a group of them.
    updates = mini_batches_per_step(config) if given_answers_of(config, objective) else None
    return Batching(
        updates=1 if trains_on_whole_batches(config) else updates,
        has_several_updates=mini_batches_per_step(config) * actor.ppo_epochs > 1,
        rows_multiple=multiple,
        training_samples=rollout.n,
        validation_samples=rollout.val_kwargs.n,
    )
