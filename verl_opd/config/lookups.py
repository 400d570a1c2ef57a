"""Names that several processes share, and short questions to a config."""

from typing import Any

CPU_ROLLOUT = "transformers"
CPU_WEIGHT_TRANSPORT = "cpu_file"
OPENENV_LOOP = "openenv"
TEACHER_KL_METRIC = "val-aux/teacher_kl"
TRAINER_MODES = ("sync", "colocate_async", "separate_async")
TRAINER_PREFIX = "opd_"  # before a mode, it names our trainer for that mode


def has_preset(config: Any) -> bool:
    return "verl_opd" in config


def is_on_cpu(config: Any) -> bool:
    runtime_env = (config.get("ray_kwargs") or {}).get("ray_init", {}).get("runtime_env") or {}
    return (runtime_env.get("env_vars") or {}).get("VERL_PLATFORM") == "cpu"


def is_megatron(config: Any) -> bool:
    return bool(config.actor_rollout_ref.actor.strategy == "megatron")


def attention_of(model: Any) -> str:
    return str(model.override_config.get("attn_implementation", "flash_attention_2"))


def uses_lora(config: Any) -> bool:
    model = config.actor_rollout_ref.model
    return bool(model.lora_rank or model.lora.rank or model.lora_adapter_path)


def uses_openenv(config: Any) -> bool:
    return bool(config.openenv.url or config.openenv.app)
