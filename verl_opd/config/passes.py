"""How a batch becomes gradient steps, and whether the old-log-prob pass has to run."""

from dataclasses import dataclass
from typing import Any

from verl_opd.config.lookups import is_megatron, uses_lora
from verl_opd.config.objective import objective_of


@dataclass(frozen=True)
class Need:
    """A reason why the student's log-probs from before the update cannot be taken from the update itself."""

    reason: str
    remedy: str


def model_parallel_size(config: Any) -> int:
    """How many devices work on the same rows."""
    if not is_megatron(config):
        return sequence_parallel_size(config)
    layout = config.actor_rollout_ref.actor.megatron
    return int(layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size * layout.context_parallel_size)


def data_parallel_size(config: Any) -> int:
    return int(config.trainer.n_gpus_per_node * config.trainer.nnodes // model_parallel_size(config))


def sequence_parallel_size(config: Any) -> int:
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


def mini_batches_per_step(config: Any) -> int:
    return int(-(-config.data.train_batch_size // config.actor_rollout_ref.actor.ppo_mini_batch_size))


def trains_on_whole_batches(config: Any) -> bool:
    """Whether each batch that leaves the replay buffer is one mini-batch, however many rows its episodes have."""
    return config.trainer.v1.trainer_mode == "separate_async" or mini_batches_per_step(config) == 1


def corrects_rollouts(config: Any) -> bool:
    correction = config.algorithm.rollout_correction
    return bool(correction.rollout_is or correction.rollout_rs or config.algorithm.seq_logprob_error_threshold)


def needs_of_other_features(config: Any) -> list[Need]:
    """Features that read the old log-probs outside the loss."""
    actor, correction = config.actor_rollout_ref.actor, config.algorithm.rollout_correction
    needs = []
    if config.algorithm.use_kl_in_reward:
        reason = "algorithm.use_kl_in_reward=true reads the old log-probs"
        needs.append(Need(reason, "algorithm.use_kl_in_reward=false"))
    if correction.rollout_is and correction.rollout_is_batch_normalize:
        key = "algorithm.rollout_correction.rollout_is_batch_normalize"
        needs.append(Need(f"{key}=true needs the whole batch's weights before the update", f"{key}=false"))
    if is_megatron(config) and actor.megatron.router_replay.mode == "R2":
        key = "actor_rollout_ref.actor.megatron.router_replay.mode"
        needs.append(Need(f"{key}=R2 records its routes in that pass", f"{key}=disabled"))
    return needs


def reasons_ratio_is_not_one(config: Any, dropout: bool) -> list[Need]:
    actor, prompts = config.actor_rollout_ref.actor, config.data.train_batch_size
    needs = []
    if mini_batches_per_step(config) > 1:
        key = "actor_rollout_ref.actor.ppo_mini_batch_size"
        reason = f"data.train_batch_size={prompts} and {key}={actor.ppo_mini_batch_size} make"
        needs.append(Need(f"{reason} {mini_batches_per_step(config)} updates per batch", f"{key}={prompts}"))
    if actor.ppo_epochs > 1:
        key = "actor_rollout_ref.actor.ppo_epochs"
        needs.append(Need(f"{key}={actor.ppo_epochs} makes several updates per batch", f"{key}=1"))
    if dropout:
        reason = "the student (actor_rollout_ref.model.path) has dropout, so two passes differ"
        where = "actor.megatron.override_transformer_config" if is_megatron(config) else "model.override_config"
        adapter = " and model.lora.dropout" if is_megatron(config) and uses_lora(config) else ""
        needs.append(Need(reason, f"its dropout to 0 in actor_rollout_ref.{where}{adapter}"))
    return needs


def old_log_prob_pass(config: Any, dropout: bool) -> tuple[bool, str]:
    """Whether the pass runs, and why."""
    objective = objective_of(config)
    if config.algorithm.rollout_correction.bypass_mode:
        return False, "bypass_mode takes the sampler's log-probs instead"
    if config.algorithm.force_on_policy_ratio is False:
        return True, "algorithm.force_on_policy_ratio=false"
    if needs := needs_of_other_features(config):
        return True, needs[0].reason
    if not (objective.has_policy_loss or objective.loss_as_advantage or corrects_rollouts(config)):
        return False, "a direct loss never reads it"
    if needs := reasons_ratio_is_not_one(config, dropout):
        return True, needs[0].reason
    return False, "with one update per batch the ratio is exactly 1"
