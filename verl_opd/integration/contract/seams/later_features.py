"""Settings that verl 0.9.0 and the main of August 2026 would ignore, or fail on inside the cluster."""

from omegaconf import DictConfig

from verl_opd.integration.contract.clauses import Clause, Runs, setting, trainer_mode
from verl_opd.integration.contract.kinds import Habit, Name, Seam

_BUFFER = "verl.trainer.ppo.v1.replay_buffer"
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def _samples_only_apart(config: DictConfig) -> bool:
    return trainer_mode(config) == "separate_async" and setting(config, "actor_rollout_ref.hybrid_engine") is False


def _filters_by_reward(config: DictConfig) -> bool:
    metric = setting(config, "algorithm.filter_groups.metric")
    return bool(setting(config, "algorithm.filter_groups.enable")) and metric in (None, "reward")


def _takes_any_staleness(config: DictConfig) -> bool:
    return setting(config, "trainer.v1.sampler.max_off_policy_threshold") is None


def _aggregates_gspo_otherwise(config: DictConfig) -> bool:
    is_gspo = setting(config, f"{_ACTOR}.policy_loss.loss_mode") == "gspo"
    return is_gspo and setting(config, f"{_ACTOR}.loss_agg_mode") != "seq-mean-token-mean"


def _prefills_more_than_a_batch(config: DictConfig) -> bool:
    name, is_chunked, batch, context, prompt, response = (
        setting(config, f"{_ROLLOUT}.{key}")
        for key in (
            *("name", "enable_chunked_prefill", "max_num_batched_tokens"),
            *("max_model_len", "prompt_length", "response_length"),
        )
    )
    are_numbers = all(isinstance(each, int) for each in (batch, context or 0, prompt, response))
    return name == "vllm" and is_chunked is False and are_numbers and batch < (context or prompt + response)


_FEATURES: dict[Runs, Seam] = {
    Runs("actor_rollout_ref.hybrid_engine=false", _samples_only_apart): Name(
        "verl.workers.rollout.llm_server", "LLMServerManager.create_empty"
    ),
    Runs("algorithm.filter_groups.metric=reward", _filters_by_reward): Name(_BUFFER, "FILTER_GROUPS_REWARD_METRIC"),
    Runs("trainer.v1.sampler.max_off_policy_threshold=null", _takes_any_staleness): Habit(
        _BUFFER, "self.max_off_policy_threshold is not None", "accepts answers of any age"
    ),
    Runs(f"gspo with any {_ACTOR}.loss_agg_mode but seq-mean-token-mean", _aggregates_gspo_otherwise): Habit(
        "verl.trainer.ppo.core_algos",
        "agg_loss(loss_agg_mode=loss_agg_mode)",
        "aggregates as it is told",
        within="compute_policy_loss_gspo",
    ),
    Runs(
        f"{_ROLLOUT}.enable_chunked_prefill=false with max_num_batched_tokens below the context",
        _prefills_more_than_a_batch,
    ): Habit(
        "verl.workers.rollout.vllm_rollout.vllm_async_server",
        "self.config.max_num_batched_tokens = self.config.max_model_len",
        "makes room for a whole prompt",
    ),
}
CLAUSES = tuple(Clause([seam], runs, since="0.9.1") for runs, seam in _FEATURES.items())
