"""A LoRA adapter on FSDP: its dropout, and its dtypes (patch 0015)."""

from typing import Any

import torch


def set_adapters_dropout(engine: Any, rate: float) -> None:
    """A continued adapter brings the rate of its first training, and rollouts are sampled without it."""
    for name, module in engine.module.named_modules():
        if isinstance(module, torch.nn.Dropout) and ".lora_dropout." in name:
            module.p = rate


def settle_trainable_dtypes(engine: Any) -> None:
    """FSDP2 notes the dtypes of what trains at its first forward pass. With the adapter off, it would find none."""
    if engine.engine_config.strategy == "fsdp2":
        with engine.eval_mode():
            engine.module._get_fsdp_state()._lazy_init()
