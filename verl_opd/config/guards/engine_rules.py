"""Settles and checks the inference engines: the student's, and those of the teachers in the pool."""

import importlib.util

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import MODEL, ROLLOUT, Findings, Refusal, Rewrite
from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT, is_megatron
from verl_opd.config.teachers import DEFAULT_NAME, entries_in_use, placement_of, setting_of

WIDTH = "tensor_model_parallel_size"
_VERLS_POOL_WIDTH = 2
_DTYPES = ("bfloat16", "bf16", "float16", "fp16", "float32", "fp32")


def chooses_pool_width(facts: Facts, teacher: str) -> bool:
    """An added teacher takes its `inference` from the default one."""
    keys = [setting_of(name, f"inference.{WIDTH}") for name in (teacher, DEFAULT_NAME)]
    return any(
        key in facts.typed_keys or OmegaConf.select(facts.asked, key) not in (None, _VERLS_POOL_WIDTH) for key in keys
    )


def transformers_engines_get_defaults(config: DictConfig, facts: Facts) -> Findings:
    if config.actor_rollout_ref.rollout.name == TRANSFORMERS_ROLLOUT:
        yield Rewrite(f"{ROLLOUT}.load_format", "auto", None)  # it reads the files, so LoRA's base need not be sent
    for name, entry in entries_in_use(config).items():
        is_served = placement_of(entry, config.distillation.nnodes).in_pool
        if is_served and entry.inference.name == TRANSFORMERS_ROLLOUT and not chooses_pool_width(facts, name):
            yield Rewrite(setting_of(name, f"inference.{WIDTH}"), 1, None)


def adapted_experts_are_merged(config: DictConfig, facts: Facts) -> Findings:
    """On FSDP, the adapter's own rules decide this."""
    section, has_experts = config.actor_rollout_ref, facts.student and facts.student.summary.experts
    if section.rollout.name == TRANSFORMERS_ROLLOUT and is_megatron(config) and section.model.lora.rank and has_experts:
        yield Rewrite(f"{MODEL}.lora.merge", True, "the transformers rollout takes no adapter on experts")


def engines_can_run(config: DictConfig, facts: Facts) -> Findings:
    rollout, judge = config.actor_rollout_ref.rollout, config.reward.reward_model
    for key, engine in facts.engines(config).items():
        yield from _transformers_can_serve(key, engine)
        if missing := why_missing(key, engine.name):
            yield facts.refusal_at_launch(missing)
    if rollout.name == TRANSFORMERS_ROLLOUT and rollout.checkpoint_engine.backend == "delta_sharded":
        key = f"{ROLLOUT}.checkpoint_engine.backend"
        yield Refusal(f"{key}=delta_sharded sends changes that only vLLM and SGLang can apply. Set {key}=naive.")
    if judge.enable and OmegaConf.select(judge, "rollout.name") == TRANSFORMERS_ROLLOUT:
        key = "reward.reward_model.rollout.name"
        yield Refusal(f"{key}={TRANSFORMERS_ROLLOUT} has no HTTP server, which verl's rewards call. Set {key}=vllm.")


def writers_can_run(config: DictConfig, facts: Facts) -> Findings:
    """`generate` starts only the engines that its teachers need, and none once all prompts are answered."""
    for key, engine in facts.engines(config).items():
        yield from _transformers_can_serve(key, engine)


def why_missing(key: str, engine: str) -> str | None:
    if engine not in ("vllm", "sglang") or importlib.util.find_spec(engine):
        return None
    return (
        f"{key}.name={engine} is not installed here. Use verl's image for that engine, or install it by verl's "
        f"installation guide; or set {key}.name={TRANSFORMERS_ROLLOUT}, which is slower; or add hardware=cpu."
    )


def _transformers_can_serve(key: str, engine: DictConfig) -> Findings:
    if engine.name != TRANSFORMERS_ROLLOUT:
        return
    sizes = (WIDTH, "data_parallel_size", "pipeline_model_parallel_size")
    if wider := [f"{key}.{size}=1" for size in sizes if engine.get(size, 1) > 1]:
        yield Refusal(f"{key}.name={engine.name} runs each server in one process. Set {' '.join(wider)}.")
    if engine.dtype not in _DTYPES:
        yield Refusal(f"{key}.name={engine.name} knows no dtype={engine.dtype}. Set {key}.dtype=bfloat16.")
    for option, off in (("quantization", "null"), ("enable_rollout_routing_replay", "false")):
        if engine.get(option):
            yield Refusal(f"{key}.name={engine.name} has no {option}. Set {key}.{option}={off}, or use vllm.")
