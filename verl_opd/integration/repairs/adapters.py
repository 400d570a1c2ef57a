"""A LoRA adapter on FSDP: its dropout, its dtypes (patch 0015), and FSDP2's units around it.

A first pass with the adapter off fixes the wrong dtypes, and verl cannot shard an adapted head or embedding.
"""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from verl.utils import fsdp_utils
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.repairs.faults import found
from verl_opd.integration.replacing import replaced
from verl_opd.models.adapters import adapted_layers


def set_adapters_dropout(engine: Any, rate: float) -> None:
    """A continued adapter brings the rate of its first training, and rollouts are sampled without it."""
    for name, module in engine.module.named_modules():
        is_adapters = isinstance(module, torch.nn.Dropout) and ".lora_dropout." in name
        if is_adapters and found("an adapter's old dropout", module.p != rate):
            module.p = rate


def settle_trainable_dtypes(engine: Any) -> None:
    """FSDP2 notes the dtypes of what trains at its first forward pass. With the adapter off, it would find none."""
    if engine.engine_config.strategy != "fsdp2":
        return
    with engine.eval_mode():
        # Only verl's part of turning the adapter off.
        with replaced(engine.module, "disable_adapter", nullcontext), engine.disable_adapter():
            state = engine.module._get_fsdp_state()
        if found("FSDP2 starts with the adapter off", state._is_root is None):
            state._lazy_init()


@functools.cache
def shard_around_adapters() -> None:
    """FSDP2 cannot take peft's wrapper of an embedding or a head as a unit. It joins the root, as tied ones do."""
    shard_model = transformer_impl.apply_fsdp2

    def shard_model_around_adapters(model: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        shard = fsdp_utils.fully_shard
        adapted = {module for _, layer in adapted_layers(model) for module in layer.modules()}

        def shard_unless_adapted(module: torch.nn.Module, **settings: Any) -> Any:
            return module if found("an adapted layer as a unit", module in adapted) else shard(module, **settings)

        with replaced(fsdp_utils, "fully_shard", shard_unless_adapted):
            return shard_model(model, *arguments, **options)

    transformer_impl.apply_fsdp2 = shard_model_around_adapters
