"""The student's weights on FSDP as plain transformers has them: gathered one by one, with any adapter merged in.

verl merges shard by shard, and skips the root's layers.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from verl.utils.device import get_device_id
from verl.utils.model import convert_weight_keys
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from verl_opd.models.adapters import adapted_layers, with_adapter
from verl_opd.models.skeleton import build_skeleton, quietly

_PEFT_PREFIX = "base_model.model."


def _unwrapped(engine: Any) -> Any:
    return getattr(engine.module, "_fsdp_wrapped_module", engine.module)


def skeleton_of(engine: Any) -> Any:
    return build_skeleton(engine.model_config.hf_config, engine.model_config.trust_remote_code)


@torch.no_grad()
def whole_weights(engine: Any) -> Iterator[tuple[str, Tensor]]:
    """Every rank must take all of them. The model in training is never written to."""
    shards = engine.module.state_dict()
    if hasattr(_unwrapped(engine), "peft_config"):
        shards = {name.removeprefix(_PEFT_PREFIX): shard for name, shard in shards.items()}
        for path, layer in _adapted_skeleton_layers(engine):
            weights = {name: _gathered(shards.pop(f"{path}.{name}")) for name in layer.state_dict()}
            yield from ((f"{path}.{name}", weight) for name, weight in _merged(layer, weights).items())
    yield from ((name, _gathered(shard)) for name, shard in shards.items())


@functools.cache
def _adapted_skeleton_layers(engine: Any) -> list[tuple[str, Any]]:
    skeleton = skeleton_of(engine)
    with_adapter(skeleton, _unwrapped(engine).peft_config["default"])
    return list(adapted_layers(skeleton))


def _gathered(shard: Tensor) -> Tensor:
    shard = shard.to(get_device_id())
    return shard.full_tensor() if hasattr(shard, "full_tensor") else shard


def _merged(layer: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """By peft's own code for that kind of layer, on a copy in fp32: bf16 would round most of a small adapter away."""
    layer = copy.deepcopy(layer)
    layer.load_state_dict({name: weight.to(torch.float32, copy=True) for name, weight in weights.items()}, assign=True)
    with quietly():
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return dict(layer.unload_and_optionally_merge_module(True, False, None).state_dict())
        layer.merge()
    return dict(layer.get_base_layer().state_dict())


def send_merged_weights_whole(engine: Any) -> None:
    """For `lora.merge`. verl merges shard by shard, skips what the root holds, and leaves the experts stacked.

    This stays on: verl merges into the weights in training, so a try could harm them. Ours is right on any verl.
    """
    if not (engine.model_config.lora.get("merge") and hasattr(_unwrapped(engine), "peft_config")):
        return
    verls_weights = engine.get_per_tensor_param

    def for_rollouts() -> Iterator[tuple[str, Tensor]]:
        model = _unwrapped(engine)
        renamed = (
            pair for whole in whole_weights(engine) for pair in convert_weight_keys(dict([whole]), model).items()
        )
        try:
            yield from unfuse_moe_params(renamed, engine.model_config.hf_config.model_type)
        finally:
            if engine.is_param_offload_enabled:
                engine.to("cpu", model=True, optimizer=False, grad=False)

    def merged_weights(*arguments: Any, **options: Any) -> tuple[Iterator[tuple[str, Tensor]], None]:
        verls_weights(*arguments, **options)  # brings the model to the device; its own weights are lazy, and never read
        return for_rollouts(), None

    engine.get_per_tensor_param = merged_weights
