"""Writes a model with its adapter merged in, for engines that take an adapter only from a trainer."""

from pathlib import Path
from typing import Any

from verl_opd.models.quantization import dequantize_on_load
from verl_opd.models.skeleton import auto_class_of, quietly


def save_merged(location: str, hf_config: Any, adapter: str, folder: Path, dtype: str, trust_remote_code: bool) -> None:
    """On the host, which needs room for the whole model in `dtype`."""
    from peft import PeftModel
    from transformers import GenerationConfig

    dequantize_on_load(hf_config)
    with quietly():
        model = auto_class_of(hf_config).from_pretrained(
            location, config=hf_config, dtype=dtype, attn_implementation="eager", trust_remote_code=trust_remote_code
        )
        merged = PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
        # `save_pretrained` refuses settings that loading accepts, and each request names its own.
        merged.generation_config = GenerationConfig()
        merged.save_pretrained(folder)
