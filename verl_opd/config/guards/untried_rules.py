"""What verl offers and we have never run: refused where it cannot be right, and otherwise named in the plan."""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, MODEL, ROLLOUT, Findings, Refusal, Untested
from verl_opd.config.lookups import RAY_WEIGHT_TRANSPORT, TRANSFORMERS_ROLLOUT, is_megatron, is_on_cpu, uses_critic
from verl_opd.config.wording import shown

_ENGINE_GROUPS = ("fsdp_config", "megatron")
_MEGATRON = f"{ACTOR}.megatron"
_TRANSFORMER = f"{_MEGATRON}.override_transformer_config"
# Each key with the values that have run, besides null. The first are those that `selftest` would try.
_OF_AN_ENGINE = {
    "name": ("vllm", TRANSFORMERS_ROLLOUT),
    "data_parallel_size": (1,),
    "pipeline_model_parallel_size": (1,),
    "expert_parallel_size": (1,),
    "disaggregation.enabled": (False,),
}
_OF_TRAINING = {
    f"{ROLLOUT}.checkpoint_engine.backend": ("naive", RAY_WEIGHT_TRANSPORT),
    f"{MODEL}.use_liger": (False,),
    f"{MODEL}.tiled_mlp.enabled": (False,),
    f"{ACTOR}.ulysses_sequence_parallel_size": (1,),
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": (1,),
    f"{_MEGATRON}.use_megatron_fsdp": (False,),
    "transfer_queue.backend.storage_backend": ("SimpleStorage",),
}
# These need a kind of model that `selftest` does not make, or round more than it allows.
_OF_AN_ENGINE_BEYOND_SELFTEST = {"quantization": ()}
_OF_TRAINING_BEYOND_SELFTEST = {
    f"{MODEL}.mtp.enable": (False,),
    f"{_MEGATRON}.router_replay.mode": ("disabled",),
    f"{_TRANSFORMER}.fp8": (),
    f"{_TRANSFORMER}.fp4": (),
    "reward.reward_model.enable": (False,),
}
_FP16 = ("fp16", "float16")
_DTYPES = (f"{ACTOR}.fsdp_config.dtype", f"{_MEGATRON}.dtype")
_MIXED = f"{ACTOR}.fsdp_config.mixed_precision.param_dtype"
_MEGATRONS_SIZES = ("tensor_model", "pipeline_model", "expert_model", "context")


def engine_is_fsdp_or_megatron(config: DictConfig, facts: Facts) -> Findings:
    """Every other rule reads keys that only these two have."""
    section = config.actor_rollout_ref
    actor, reference = (
        next((group for group in _ENGINE_GROUPS if group in section[role]), None) for role in ("actor", "ref")
    )
    if not actor:
        chosen = config.get("model_engine")
        named = f"model_engine={chosen}" if chosen not in (None, "dp", "megatron") else f"The engine of {ACTOR}"
        yield Refusal(
            f"{named} is not supported: the teacher and the loss hook into verl's FSDP and Megatron engines only. "
            "Set model_engine=dp or model_engine=megatron."
        )
    elif reference != actor:
        yield Refusal(
            f"actor_rollout_ref.ref has another engine than {ACTOR}. Choose both with model_engine=dp or "
            "model_engine=megatron."
        )


def engines_have_run(config: DictConfig, facts: Facts) -> Findings:
    if not is_on_cpu(config) and config.trainer.device not in ("cuda", "cpu"):  # verl turns `cpu` into what it finds
        yield Untested(f"trainer.device={shown(config.trainer.device)}")
    for key, engine in facts.engines(config).items():
        if engine.name == "trtllm":
            yield Refusal(
                f"{key}.name=trtllm is not supported: we have never run it, and do not know which log-probs it "
                f"reports. Set {key}.name=vllm."
            )
        yield from _untested(engine, _OF_AN_ENGINE, f"{key}.")
        yield from _untested(engine, _OF_AN_ENGINE_BEYOND_SELFTEST, f"{key}.", is_selftested=False)


def training_has_run(config: DictConfig, facts: Facts) -> Findings:
    for key in (f"{ACTOR}{group}.qat.enable" for group in ("", ".fsdp_config", ".megatron")):
        if OmegaConf.select(config, key):
            yield Refusal(
                f"{key}=true is not supported: the saved student and a self-teacher would lack its quantization. "
                f"Set {key}=false."
            )
    yield from _untested(config, _OF_TRAINING)
    dtypes = _DTYPES if config.actor_rollout_ref.actor.strategy == "fsdp2" else (*_DTYPES, _MIXED)
    yield from (Untested(f"{key}={dtype}") for key in dtypes if (dtype := OmegaConf.select(config, key)) in _FP16)
    if is_megatron(config):
        keys = (f"{_MEGATRON}.{size}_parallel_size" for size in _MEGATRONS_SIZES)
        sizes = [f"{key}={size}" for key in keys if (size := OmegaConf.select(config, key)) not in (None, 1)]
        if len(sizes) > 1:
            yield Untested(" together with ".join(sizes))
    yield from _untested(config, _OF_TRAINING_BEYOND_SELFTEST, is_selftested=False)
    if uses_critic(config):
        yield Untested("a critic", is_selftested=False)


def _untested(
    group: DictConfig, tried: dict[str, tuple[Any, ...]], prefix: str = "", is_selftested: bool = True
) -> Iterator[Untested]:
    for key, values in tried.items():
        if (value := OmegaConf.select(group, key)) not in (None, *values):
            yield Untested(f"{prefix}{key}={shown(value)}", is_selftested)
