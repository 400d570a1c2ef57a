"""How Megatron divides a model, and what a teacher takes over from the student's settings."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.spec import ModelSummary

_END_STAGES = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")
_COUNTED_AS_LAYERS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
DROPOUTS = ("attention_dropout", "hidden_dropout")
EXPLICIT_STAGES = "pipeline_model_parallel_layout"
UNEVEN_STAGES = (*_END_STAGES, *_COUNTED_AS_LAYERS, EXPLICIT_STAGES)
# Quantization would blur the teacher's scores, and its multi-token heads are never read.
_FOR_TRAINING_ONLY = ("fp8", "fp4", "mtp_")


def config_overrides(config: DictConfig) -> Any:
    """Those of the student's `config.json`."""
    overrides = config.actor_rollout_ref.model.override_config
    return overrides.get("model_config", overrides)


def overrides_of(engine: Any) -> dict[str, Any]:
    overrides: Any = OmegaConf.to_container(engine.override_transformer_config, resolve=True)
    return overrides


def teacher_overrides(section: Any, teacher: ModelSummary, student: ModelSummary) -> dict[str, Any]:
    """`section` is `actor_rollout_ref`. Unless `ref` has overrides of its own, verl gives it the student's."""
    parallelism, overrides = section.actor.megatron, overrides_of(section.ref.megatron)
    if overrides == overrides_of(parallelism):
        left_out = _FOR_TRAINING_ONLY + (() if teacher.layers == student.layers else UNEVEN_STAGES)
        overrides = {key: value for key, value in overrides.items() if not key.startswith(left_out)}
    if teacher.vocab_size % parallelism.tensor_model_parallel_size and not section.ref.megatron.vanilla_mbridge:
        overrides["should_pad_vocab"] = True  # the added ids are never compared, and a teacher is never exported
    return overrides


def stages_divide(layers: int, parallelism: Any, overrides: Mapping[str, Any]) -> bool:
    if overrides.get(EXPLICIT_STAGES):
        return True  # Megatron has a grammar of its own for it
    chunks = parallelism.virtual_pipeline_model_parallel_size or 1
    ends = [overrides[key] for key in _END_STAGES if overrides.get(key)]
    left = layers + sum(bool(overrides.get(key)) for key in _COUNTED_AS_LAYERS) - sum(ends)
    stages = parallelism.pipeline_model_parallel_size - len(ends)
    middle_divides = left > 0 and left % (stages * chunks) == 0 if stages > 0 else left == stages == 0
    return middle_divides and not any(end % chunks for end in ends)
