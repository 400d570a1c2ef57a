"""Names that several processes share, and short questions to a config."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

AGENT_MANAGER = "verl_opd.integration.rollout.agent_worker.AgentManager"
TRANSFORMERS_ROLLOUT = "transformers"
RAY_WEIGHT_TRANSPORT = "ray_queue"
OPENENV_LOOP = "openenv"
TEMPERED_LOG_PROBS = "tempered_logprobs"  # a mode of that rollout: after the temperature, and before any cut
TOOL_LOOP = "tool_agent"
SINGLE_TURN = "single_turn_agent"  # verl's agent loop for one answer
TEACHER_KL_METRIC = "val-aux/teacher_kl"
TRAINER_MODES = ("sync", "colocate_async", "separate_async")
TRAINER_PREFIX = "opd_"  # before a mode, it names our trainer for that mode


def has_preset(config: DictConfig) -> bool:
    return "verl_opd" in config


def is_on_cpu(config: DictConfig) -> bool:
    key = "ray_kwargs.ray_init.runtime_env.env_vars.VERL_PLATFORM"
    return bool(OmegaConf.select(config, key, throw_on_resolution_failure=False) == "cpu")


def frees_memory(rollout: Any) -> bool:
    """Whether an engine on the trainer's devices gives them back while the trainer works."""
    return bool(rollout.free_cache_engine and (rollout.name == "sglang" or rollout.get("enable_sleep_mode", True)))


def is_megatron(config: DictConfig) -> bool:
    return bool(config.actor_rollout_ref.actor.strategy == "megatron")


def uses_critic(config: DictConfig) -> bool:
    enable = config.critic.enable
    return bool(config.algorithm.adv_estimator == "gae" if enable is None else enable)


def filters_groups(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, "algorithm.filter_groups.enable"))


def has_colocated_reward_model(config: DictConfig) -> bool:
    reward_model = config.reward.reward_model
    return bool(reward_model.enable and not reward_model.enable_resource_pool)


def loaded_contents(config: DictConfig) -> list[str]:
    contents = config.actor_rollout_ref.actor.checkpoint.load_contents
    return ["model", "optimizer", "extra"] if contents is None else list(contents)


def attention_of(model: Any) -> str:
    return str(model.override_config.get("attn_implementation", "flash_attention_2"))


def adapter_rank(model: Any) -> int:
    """Each engine has a key of its own for it."""
    return int(model.lora_rank or model.lora.rank or 0)


def uses_lora(config: DictConfig) -> bool:
    model = config.actor_rollout_ref.model
    return bool(adapter_rank(model) or model.lora_adapter_path)


def validates(config: DictConfig) -> bool:
    return bool(config.trainer.val_before_train or config.trainer.test_freq > 0)


def uses_openenv(config: DictConfig) -> bool:
    return bool(config.openenv.url or config.openenv.app)


def template_options(config: DictConfig) -> dict[str, Any]:
    options: Any = OmegaConf.to_container(config.data.apply_chat_template_kwargs, resolve=True)
    return dict(options)


def given_column(config: DictConfig) -> str | None:
    """None in a run that trains on no given answers."""
    keys = config.distillation.off_policy
    return keys.response_key if keys.share and not config.trainer.val_only else None


def agent_loop_of(row: Mapping[str, Any], config: DictConfig) -> str:
    return str(row.get("agent_name") or config.actor_rollout_ref.rollout.agent.default_agent_loop)
