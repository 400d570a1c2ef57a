"""A model with its adapter merged in, for engines that take an adapter only from a trainer, and for publishing."""

import functools
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from verl_opd.models.adapters import lora_scale
from verl_opd.models.quantization import dequantize_on_load
from verl_opd.models.skeleton import auto_class_of, quietly
from verl_opd.models.tensors import Stored

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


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


def merged_as_read(base: dict[str, Stored], adapter: dict[str, Stored], lora_config: Any) -> dict[str, Stored] | None:
    """In fp32, for a plain adapter. None unless each of its tensors is a factor of a matrix under its stored name."""
    factors: dict[str, dict[str, Stored]] = {}
    for name, stored in adapter.items():
        if not ((found := _FACTOR.fullmatch(name)) and f"{found[1]}.weight" in base):
            return None
        factors.setdefault(f"{found[1]}.weight", {})[found[2]] = stored
    scale = lora_scale(lora_config.to_dict())

    def read(name: str) -> Tensor:
        weight = base[name].read().float()
        if pair := factors.get(name):
            return weight + scale * (pair["B"].read().float() @ pair["A"].read().float())
        return weight

    floats = {name: stored.header for name, stored in base.items() if stored.header.is_floating_point()}
    return base | {name: Stored(header.float(), functools.partial(read, name)) for name, header in floats.items()}
