"""Completes the `huggingface` folder of a checkpoint, so that transformers loads the student as it was trained."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from verl_opd.whole_file import replace_when_whole


def finish_saved_student(actor_folder: Path, stop_ids: Sequence[int], model_config: Any) -> None:
    from transformers import GenerationConfig

    for config_file in actor_folder.glob("**/huggingface/config.json"):
        folder = config_file.parent
        saved = (folder / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(folder) if saved else GenerationConfig()
        generation.eos_token_id = list(stop_ids)
        generation.save_pretrained(folder)
        if model_config.lora_rank > 0:
            _merge_adapter(folder, actor_folder)


def _merge_adapter(folder: Path, actor_folder: Path) -> None:
    """verl saves a LoRA student under peft's names, which transformers would replace with random weights."""
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file
    from verl.utils.fsdp_utils import normalize_peft_param_name

    files = sorted(folder.glob("*.safetensors"))
    adapter: dict[str, torch.Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            adapter |= {name: stored.get_tensor(name) for name in stored.keys() if "lora_" in name}  # noqa: SIM118
    if not adapter:
        return
    lora = json.loads((actor_folder / "lora_train_meta.json").read_text())
    for file in files:
        weights = load_file(file)
        for name, base in weights.items():
            if name.endswith(".base_layer.weight"):
                down, up = (adapter[name.replace("base_layer", f"lora_{half}.default")].float() for half in "AB")
                weights[name] = (base + lora["lora_alpha"] / lora["r"] * up @ down).to(base.dtype)
        with replace_when_whole(file) as draft:
            save_file(normalize_peft_param_name(weights), draft, metadata={"format": "pt"})
    index_file = folder / "model.safetensors.index.json"
    if index_file.exists():
        index = json.loads(index_file.read_text())
        index_file.write_text(json.dumps(index | {"weight_map": normalize_peft_param_name(index["weight_map"])}))
