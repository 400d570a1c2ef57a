"""The models and prompts of a selftest, in shapes that the launch's parallel sizes divide."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.findings import ACTOR, ROLLOUT
from verl_opd.config.passes import sequence_parallel_size
from verl_opd.config.teachers import teachers_of
from verl_opd.models.skeleton import quietly
from verl_opd.selftest import tiny_models

_HEAD_WIDTH = 64  # every attention kernel has it
_NORM_WEIGHT = 0.46875  # in place of 1, at which bf16 would round a whole update away
_ROWS_A_DEVICE, _FEWEST_ROWS = 4, 16


@dataclass(frozen=True)
class Materials:
    student: str
    adapter: str | None
    teacher: str
    data: str
    batch_size: int
    prompts: list[list[int]]  # in the order of the data


def make_materials(folder: Path, config: DictConfig, steps: int, adapter_rank: int, is_tied: bool) -> Materials:
    shape = shape_for(config)
    with quietly():
        student = _save_model(folder / "student", 1, shape | {"tie_word_embeddings": is_tied})
        teacher = _save_model(folder / "teacher", 2, shape)
        lora = {"r": adapter_rank, "lora_alpha": math.ceil(16 * math.sqrt(adapter_rank))}
        adapter = tiny_models.save_adapter(folder / "adapter", student, **lora) if adapter_rank else None
    multiple = _ROWS_A_DEVICE * config.trainer.nnodes * config.trainer.n_gpus_per_node
    batch_size = math.ceil(_FEWEST_ROWS / multiple) * multiple
    # An async run takes some prompts early. The last two words differ between the vocabularies.
    texts = tiny_models.make_prompts(batch_size * (steps + 2), words=tiny_models.WORDS[8:-2])
    chats = [tiny_models.chat(text) for text in texts]
    prompts = tiny_models.make_tokenizer().apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    data = tiny_models.save_prompts(folder / "prompts.parquet", texts)
    return Materials(student, adapter, teacher, data, batch_size, prompts)


def _save_model(folder: Path, seed: int, shape: dict[str, Any]) -> str:
    model = tiny_models.load_model(tiny_models.save_model(folder, seed, **shape))
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data.fill_(_NORM_WEIGHT)
    model.bfloat16().float().save_pretrained(folder)  # so that every dtype starts from the same weights
    return str(folder)


def servers_of(config: DictConfig) -> list[str]:
    """The keys of the inference engines that it starts."""
    pooled = (teacher.name for teacher in teachers_of(config) if teacher.placement.in_pool)
    return [ROLLOUT, *(f"distillation.teacher_models.{name}.inference" for name in pooled)]


def shape_for(config: DictConfig) -> dict[str, Any]:
    def sizes(name: str, megatrons: str) -> list[int]:
        engines = (f"actor_rollout_ref.{side}.megatron.{megatrons}" for side in ("actor", "ref"))
        keys = (*engines, *(f"{server}.{name}" for server in servers_of(config)))
        return [max(1, OmegaConf.select(config, key) or 1) for key in keys]

    slices = math.lcm(
        sequence_parallel_size(config),
        *sizes("tensor_model_parallel_size", "tensor_model_parallel_size"),
        *sizes("tensor_model_parallel_size", "expert_tensor_parallel_size"),
    )
    stages = math.lcm(2, *sizes("pipeline_model_parallel_size", "pipeline_model_parallel_size"))
    chunks = OmegaConf.select(config, f"{ACTOR}.megatron.virtual_pipeline_model_parallel_size") or 1
    experts = math.lcm(*sizes("expert_parallel_size", "expert_model_parallel_size"))
    width = 2 * slices * _HEAD_WIDTH
    shape = {
        "num_attention_heads": 2 * slices,
        "num_key_value_heads": slices,
        "head_dim": _HEAD_WIDTH,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": stages * chunks,
        "vocab_size": math.ceil(tiny_models.VOCAB_SIZE / slices) * slices,
        "initializer_range": 0.64 / _NORM_WEIGHT / math.sqrt(width),
    }
    if experts == 1:
        return shape
    # Each token visits every expert, since rounding could tip a choice between them.
    routing = {"num_experts": experts, "num_experts_per_tok": experts, "moe_intermediate_size": width}
    return shape | routing | {"norm_topk_prob": True, "model_type": "qwen3_moe", "words": tiny_models.QWEN_WORDS}
