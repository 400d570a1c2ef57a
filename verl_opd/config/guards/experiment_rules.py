"""A name that nobody chose says nothing of what its folder holds, so under it only the same experiment resumes."""

import functools
import itertools
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import Change, is_same_value, keys_under
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT
from verl_opd.config.lookups import uses_critic
from verl_opd.config.wording import override
from verl_opd.paths import CONFIGS

_NAME, _FOLDER = "trainer.experiment_name", "trainer.default_local_dir"
_NAMED_FOLDER = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"  # verl's default
_TEACHER = r"distillation.teacher_models.[^.]+"
_ENGINE = rf"({ACTOR}|critic).(fsdp_config|fsdp|megatron)"
# How long a run is, where and how fast it runs, and what it validates, logs and saves. Any key that is not known to
# leave training as it is counts as a part of the experiment.
_OF_THE_LAUNCH = keys_under(
    r"trainer\.(?!v1\.|critic_warmup|seed)\w+|ray_kwargs|global_profiler|transfer_queue|.*\.(profiler|checkpoint)",
    r"data.(val_\w+|validation_shuffle|dataloader_num_workers|filter_overlong_prompts_workers)",
    r".*\.(use_shm|trust_remote_code|nccl_timeout|num_workers|use_remove_padding|use_torch_compile|pad_to_length\w*)",
    r".*\.(\w*micro_batch_size\w*|\w*max_token_len_per_gpu|\w*use_dynamic_bsz|\w+_parallel_size|\w+_offload)",
    r".*\.(entropy_from_logits_\w+|entropy_checkpointing|enable_gradient_checkpointing)",
    rf"{_ENGINE}.(offload_policy|reshard_after_forward|forward_prefetch|fsdp_size|sequence_parallel)",
    rf"{_ENGINE}.override_transformer_config.(recompute_\w+|attention_backend)",
    f"{ACTOR}.(calculate_entropy|use_fused_kernels)|actor_rollout_ref.ref.(?!model).*",
    f"{MODEL}.(use_liger|use_fused_kernels|fused_kernel_options|tiled_mlp|override_config.attn_implementation)",
    f"{ROLLOUT}.(val_kwargs|name|nnodes|n_gpus_per_node|gpu_memory_utilization|enforce_eager|cudagraph_capture_sizes)",
    rf"{ROLLOUT}.(free_cache_engine|max_num_\w+|max_model_len|enable_chunked_prefill|enable_prefix_caching)",
    f"{ROLLOUT}.(logprobs_mode|calculate_log_probs|scheduling_policy|load_format|layered_summon|disable_log_stats)",
    f"{ROLLOUT}.(multi_stage_wake_up|checkpoint_engine|trace|prometheus|disaggregation|engine_kwargs)",
    f"distillation.(nnodes|n_gpus_per_node|teacher_requests)|{LOSS}.(logit_free|head_kernel)",
    f"{_TEACHER}.(placement|url|api_key_env|num_replicas|inference)",
    "openenv.(max_sessions|timeout|headers_from_env)",
    "reward.(sandbox_fusion|reward_model.(nnodes|n_gpus_per_node|enable_resource_pool))",
    r"reward.reward_model.rollout.(gpu_memory_utilization|enforce_eager|free_cache_engine|max_num_\w+)",
)


@functools.cache
def _default_names() -> set[str | None]:
    trees: Any = (OmegaConf.to_container(OmegaConf.load(file)) for file in (CONFIGS / "recipe").glob("*.yaml"))
    return {"${verl_opd.preset}", *((tree.get("trainer") or {}).get("experiment_name") for tree in trees)}


def _as_written(facts: Facts) -> Any:
    return OmegaConf.to_container(facts.asked.trainer)


def _folder_follows_the_name(facts: Facts) -> bool:
    """A stored config has the launch's own folder in front."""
    return _FOLDER not in facts.typed_keys and str(_as_written(facts)["default_local_dir"]).endswith(_NAMED_FOLDER)


def has_default_name(facts: Facts) -> bool:
    is_default = _NAME not in facts.typed_keys and _as_written(facts)["experiment_name"] in _default_names()
    return is_default and _folder_follows_the_name(facts)


def is_of_the_launch(key: str) -> bool:
    return bool(_OF_THE_LAUNCH.fullmatch(key))


def makes_another_experiment(change: Change, config: DictConfig, facts: Facts) -> bool:
    if is_of_the_launch(change.key) or (change.key.startswith("critic.") and not uses_critic(config)):
        return False
    if change.before == change.now:  # other files at the same path
        return True
    # What only the guards have changed follows from another key, or from this release.
    asked = OmegaConf.select(facts.asked, change.key, default=None)
    return not is_same_value(change.before, OmegaConf.to_object(asked) if OmegaConf.is_config(asked) else asked)


def to_go_on(facts: Facts) -> str:
    """The override that chooses the present name."""
    return override(_NAME, facts.asked.trainer.experiment_name)


def to_start_anew(facts: Facts, weights: Path | None = None, keeps_resume_path: bool = False) -> str:
    """The overrides for a run in a folder that is not yet used. `weights` is a saved, merged student."""
    trainer = facts.asked.trainer
    folder = Path(trainer.default_local_dir).absolute()
    suffix = next(f"_{n}" for n in itertools.count(2) if not Path(f"{folder}_{n}").exists())
    if _folder_follows_the_name(facts):
        overrides: dict[str, str | None] = {_NAME: f"{trainer.experiment_name}{suffix}"}
    else:
        overrides = {_FOLDER: f"{folder}{suffix}"}
    if weights:
        overrides[f"{MODEL}.path"] = str(weights)
        if facts.asked.actor_rollout_ref.model.lora_adapter_path:
            overrides[f"{MODEL}.lora_adapter_path"] = None
    if trainer.resume_mode == "resume_path" and not keeps_resume_path:
        overrides["trainer.resume_mode"] = "auto"
    return " ".join(itertools.starmap(override, overrides.items()))
