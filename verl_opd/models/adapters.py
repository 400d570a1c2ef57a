"""What a LoRA adapter does to a model, learnt by putting it on the model's skeleton."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from verl_opd.errors import first_line
from verl_opd.models.skeleton import quietly
from verl_opd.models.weights import BadFiles, Fit, find_file, read_headers

CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HARMLESS_STARTS = ("gaussian", "eva", "orthogonal")
# Where peft, verl's model merger and Megatron-Bridge leave an adapter.
USUAL_PLACES = ("", "lora_adapter", "adapter")


@dataclass(frozen=True)
class Adapter:
    changes_head: bool
    changes_embedding: bool
    is_on_linear_layers: bool  # it adds B × A to linear layers, and does nothing else
    is_plain: bool  # and all at one scale, and in the body


def adapters_beside(location: str) -> list[str]:
    """The subfolders of a model that hold an adapter; "" is the model's own folder."""
    others = [file.parent.name for file in Path(location).glob(f"*/{CONFIG_FILE}")] if os.path.isdir(location) else []
    places = dict.fromkeys([*USUAL_PLACES, *sorted(others)])
    return [place for place in places if find_file(location, os.path.join(place, CONFIG_FILE), download=True)]


def read_adapter_config(location: str) -> Any:
    from peft import LoraConfig, PeftConfig

    try:
        with quietly():
            config = PeftConfig.from_pretrained(location)
    except Exception as error:
        raise BadFiles(f"has no readable {CONFIG_FILE} ({first_line(error)})") from None
    if not isinstance(config, LoraConfig):
        raise BadFiles(f"is a {type(config).__name__.removesuffix('Config')} adapter, and not LoRA")
    if not config.lora_alpha:
        raise BadFiles(f"has lora_alpha=0 in its {CONFIG_FILE}, and so does nothing")
    if isinstance(start := config.init_lora_weights, str) and start not in _HARMLESS_STARTS:
        raise BadFiles(f"has init_lora_weights={start}, which changes the base weights as it loads")
    return config


def adapter_file(location: str) -> str | None:
    return next(filter(None, (find_file(location, name, download=True) for name in _WEIGHT_FILES)), None)


def with_adapter(skeleton: Any, lora_config: Any) -> Any:
    """Changes the skeleton, and returns peft's wrapper of it."""
    from peft import PeftModel

    lora_config = copy.deepcopy(lora_config)
    lora_config.init_lora_weights = lora_config.inference_mode = False  # some ways to start need real weights
    with quietly(), torch.device("meta"):
        return PeftModel(skeleton, lora_config, low_cpu_mem_usage=True)


def adapted_layers(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost of peft's wrappers, with their paths."""
    for name, child in module.named_children():
        if hasattr(child, "base_layer") or hasattr(child, "unload_and_optionally_merge_module"):
            yield prefix + name, child
        else:
            yield from adapted_layers(child, f"{prefix}{name}.")


def examine_adapter(skeleton: Any, lora_config: Any, file: str | None) -> Adapter:
    """Uses up the skeleton. The tensors of a `file` must be exactly those that it needs."""
    from peft.tuners import lora

    head, embedding = skeleton.get_output_embeddings(), skeleton.get_input_embeddings()
    try:
        wrapper = with_adapter(skeleton, lora_config)
    except Exception as error:
        raise BadFiles(f"cannot be put on the model ({first_line(error)})") from None
    trained = [name for name, weight in wrapper.named_parameters() if weight.requires_grad]
    layers = [module for module in wrapper.modules() if isinstance(module, lora.LoraLayer)]
    scale = lora_scale(lora_config.to_dict())
    changes_head = skeleton.get_output_embeddings() is not head
    is_on_linear_layers = all(type(layer) is lora.Linear and not layer.lora_variant for layer in layers) and all(
        ".lora_" in name and name.endswith(".weight") for name in trained
    )
    adapter = Adapter(
        changes_head=changes_head,
        changes_embedding=skeleton.get_input_embeddings() is not embedding,
        is_on_linear_layers=is_on_linear_layers,
        is_plain=is_on_linear_layers
        and not changes_head
        and not any(layer.fan_in_fan_out for layer in layers)
        and all(math.isclose(layer.scaling["default"], scale) for layer in layers),
    )
    if file:
        _require_exact_tensors(wrapper, trained, file)
    return adapter


def lora_scale(lora_config: dict[str, Any]) -> float:
    rank = lora_config["r"]
    return float(lora_config["lora_alpha"] / (math.sqrt(rank) if lora_config.get("use_rslora") else rank))


def _require_exact_tensors(wrapper: Any, trained: list[str], file: str) -> None:
    """peft only warns of a tensor that it does not find, and leaves that part of the adapter out."""
    from peft import set_peft_model_state_dict

    headers = read_headers([file])
    try:
        with quietly():
            found = set_peft_model_state_dict(wrapper, headers)
    except (RuntimeError, KeyError, ValueError) as error:
        detail = " ".join(" ".join(str(error).splitlines()[:2]).split()).rstrip(".")
        raise BadFiles(f"does not fit the model ({detail})") from None
    missing = [name.replace(".default", "") for name in set(found.missing_keys) & set(trained)]
    unused = [name.replace(".default", "") for name in found.unexpected_keys]
    Fit(missing, (), unused).require("the model")
    if unused:
        raise BadFiles(f"holds tensors that its {CONFIG_FILE} does not name, such as {min(unused)}")
