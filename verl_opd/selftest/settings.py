"""The config of the selftest's runs: how the user's launch runs, and the selftest's own choice of what it trains."""

import copy
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import PretrainedConfig

from verl_opd.config.changes import keys_under, settings_of
from verl_opd.config.guards.findings import ACTOR, LOSS, MODEL, ROLLOUT
from verl_opd.config.lookups import adapter_rank, is_megatron, uses_lora
from verl_opd.config.teachers import DEFAULT_NAME, replica_width, teachers_of
from verl_opd.selftest.materials import Materials, servers_of
from verl_opd.selftest.recomputation import ADAM_EPSILON, CLIP, LEARNING_RATE, TOPK

TEACHER = f"distillation.teacher_models.{DEFAULT_NAME}"
COMPARED_STEP = 2  # the resumed run repeats it

_OF_A_SERVER = (
    r"name|dtype|\w+_parallel_size|gpu_memory_utilization|enforce_eager|cudagraph_capture_sizes|free_cache_engine"
    r"|enable_(sleep_mode|chunked_prefill|prefix_caching)|load_format|engine_kwargs|disaggregation"
)
_HOW_IT_RUNS = keys_under(
    r"ray_kwargs\.ray_init|transfer_queue|actor_rollout_ref\.(nccl_timeout|hybrid_engine)",
    r"trainer\.(nnodes|n_gpus_per_node|device|balance_batch|ray_wait_register_center_timeout|v1\.trainer_mode)",
    rf"{MODEL}\.(use_(remove_padding|liger|fused_kernels)|enable_(gradient_checkpointing|activation_offload))",
    rf"{MODEL}\.(fused_kernel_options|tiled_mlp|external_lib|override_config\.attn_implementation|lora\.merge)",
    r"actor_rollout_ref\.(actor|ref)\.(strategy|fsdp_config|megatron|ulysses_sequence_parallel_size)",
    rf"{ACTOR}\.(use_torch_compile|use_dynamic_bsz|pad_to_length|optim\.use_precision_aware_optimizer)",
    rf"{ACTOR}\.optim\.override_optimizer_config\.(\w*offload\w*|overlap_\w+|use_precision_aware_optimizer)",
    rf"{ROLLOUT}\.({_OF_A_SERVER}|nnodes|n_gpus_per_node|checkpoint_engine|layered_summon|multi_stage_wake_up)",
    rf"{ROLLOUT}\.(full_determinism|agent\.num_workers)|reward\.num_workers|data\.dataloader_num_workers",
    rf"distillation\.(nnodes|n_gpus_per_node)|{LOSS}\.(logit_free|head_kernel|support)",
    rf"{TEACHER}\.inference\.({_OF_A_SERVER})",
)
# These fit the user's model alone, or change its numbers on purpose.
_OF_THE_MODEL = keys_under(
    r".*\.megatron\.(use_dist_checkpointing|dist_checkpointing_path|router_replay)|.*\.qat|.*\.wrap_policy",
    r".*\.override_transformer_config\.(num_layers\w*|pipeline_model_parallel_layout|account_for_\w+)",
    r".*\.override_transformer_config\.(\w*dropout|fp[48]\w*|mtp_\w+)",
    r".*\.engine_kwargs\.\w+\.(hf_overrides|speculative_config|logits_processors|preferred_sampling_params)",
    r".*\.engine_kwargs\.\w+\.(max_(model_len|logprobs|num_\w+)|context_length|quantization|kv_cache_dtype)",
)
_MICRO_BATCH_SIZES = (
    f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
)


@dataclass(frozen=True)
class Setup:
    """How the user's launch runs."""

    config: DictConfig  # the default launch, with `taken`
    taken: dict[str, Any]
    left_out: list[str]  # the other keys that the user has typed
    adapter_rank: int
    is_tied: bool  # the student's head is its embedding

    @property
    def is_async(self) -> bool:
        return bool(self.config.trainer.v1.trainer_mode != "sync")

    @property
    def steps(self) -> int:
        """An async run samples ahead, so only a later step shows that new weights have arrived."""
        return COMPARED_STEP + 2 * self.is_async

    @property
    def servers_dtypes(self) -> set[str]:
        return {OmegaConf.select(self.config, f"{server}.dtype") for server in servers_of(self.config)}

    @property
    def objective(self) -> dict[str, Any]:
        """The sampled tail is left out where a recomputation could not know its weights, or its top k."""
        support = self.config.distillation.distillation_loss.support
        is_sampled = support == "teacher_topk" and not self.is_async
        return {"support": support, "topk": TOPK, "tail": "sampled" if is_sampled else "bucket"}


def setup_of(launch: DictConfig, default: DictConfig) -> Setup:
    """`default` is algorithm=opd on the launch's engine and hardware."""
    teacher = next((each for each in teachers_of(launch) if each.placement.has_devices), None)
    pooled = teacher and teacher.name
    typed, defaults = set(launch.verl_opd.typed), _flat(default)
    taken: dict[str, Any] = {f"{TEACHER}.placement": teacher.placement.name} if teacher else {}
    used = {f"distillation.teacher_models.{pooled}.placement", "trainer.default_local_dir", "model_engine"}
    for key, value in _flat(launch).items():
        ours = key.replace(f"distillation.teacher_models.{pooled}.", f"{TEACHER}.")
        if ours == key and key.startswith(TEACHER) and pooled != DEFAULT_NAME:
            continue
        if _HOW_IT_RUNS.fullmatch(ours) and not _OF_THE_MODEL.fullmatch(ours):
            used.add(key)
            if key in typed or value != defaults.get(ours):
                is_a_link = "${" in str(value) and "${oc.env:" not in str(value)  # perhaps to a key that stays behind
                taken[ours] = OmegaConf.select(launch, key) if is_a_link else value
    if teacher and teacher.placement.in_pool:  # the other teachers' devices may not make up a whole server
        width = replica_width(launch.distillation.teacher_models[teacher.name].inference)
        if (spare := launch.distillation.n_gpus_per_node % width) and launch.distillation.n_gpus_per_node > width:
            taken["distillation.n_gpus_per_node"] = launch.distillation.n_gpus_per_node - spare
    # Megatron's adapters span fused layers, which peft cannot recompute.
    rank = (adapter_rank(launch.actor_rollout_ref.model) or 8) if uses_lora(launch) and not is_megatron(launch) else 0
    used |= {f"{MODEL}.lora_rank"} if rank else set()
    left_out = sorted(key for key in typed if not any(f"{each}.".startswith(f"{key}.") for each in used))
    return Setup(_with(default, taken), taken, left_out, rank, _is_tied(launch.actor_rollout_ref.model.path))


def _is_tied(model_path: str | None) -> bool:
    """As the user's student is, if it is on this machine. Tying takes paths of its own in every engine."""
    with suppress(OSError, ValueError):
        found, _ = PretrainedConfig.get_config_dict(os.path.expanduser(model_path or ""), local_files_only=True)
        return bool(found.get("tie_word_embeddings", True))
    return True


def unbroken_config(setup: Setup, materials: Materials, folder: Path) -> DictConfig:
    epsilon = "adam_eps" if is_megatron(setup.config) else "eps"
    is_megatron_in_fp16 = OmegaConf.select(setup.config, f"{ACTOR}.megatron.dtype") == "float16"
    fixed = {
        "verl_opd.selftest": True,
        "data.train_files": materials.data,
        "data.train_batch_size": materials.batch_size,
        "data.shuffle": False,
        "data.max_prompt_length": 16,
        "data.max_response_length": 16,
        f"{MODEL}.path": materials.student,
        f"{MODEL}.lora_adapter_path": materials.adapter,
        f"{TEACHER}.model_path": materials.teacher,
        **{f"{LOSS}.{key}": value for key, value in setup.objective.items()},
        "algorithm.rollout_correction.rollout_is": None,
        f"{ACTOR}.optim.lr": LEARNING_RATE,
        f"{ACTOR}.optim.weight_decay": 0.0,
        f"{ACTOR}.optim.clip_grad": CLIP,
        f"{ACTOR}.optim.override_optimizer_config.{epsilon}": ADAM_EPSILON,
        # Megatron's own would overflow, and skip the first steps.
        **({f"{ACTOR}.optim.override_optimizer_config.initial_loss_scale": 1024} if is_megatron_in_fp16 else {}),
        # Each rank gets several micro-batches of several rows.
        f"{ACTOR}.ppo_max_token_len_per_gpu": 64,
        **dict.fromkeys(() if setup.config.actor_rollout_ref.actor.use_dynamic_bsz else _MICRO_BATCH_SIZES, 2),
        "trainer.default_local_dir": str(folder),
        "trainer.total_training_steps": setup.steps,
        "trainer.save_freq": 1,
        "trainer.val_before_train": False,
    }
    return _with(setup.config, fixed | {"verl_opd.typed": sorted(setup.taken)})


def resumed_config(unbroken: DictConfig, checkpoint: Path, folder: Path) -> DictConfig:
    resume = {"resume_mode": "resume_path", "resume_from_path": str(checkpoint), "default_local_dir": str(folder)}
    return _with(
        unbroken, {f"trainer.{key}": value for key, value in (resume | {"total_training_steps": COMPARED_STEP}).items()}
    )


def _flat(config: DictConfig) -> dict[str, Any]:
    tree: Any = OmegaConf.to_container(config)
    return dict(settings_of(tree))


def _with(config: DictConfig, values: dict[str, Any]) -> DictConfig:
    config = copy.deepcopy(config)
    for key, value in values.items():
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    return config
