"""Puts one of verl's engines on the second device, where verl's own loading and offloading move it."""

import functools
import importlib
import json
import os
from typing import Any
from unittest import mock

import torch

from stand_ins import device, environment

NAME = str(device.DEVICE)


@functools.cache
def _make_it_current() -> None:
    from verl.workers.engine import base

    from verl_opd.core.heads import projection, tiles
    from verl_opd.integration.cpu.platform import CpuPlatform

    device.install()
    # Stands for the rank's GPU, and for the name "cuda", by which verl tells loading from offloading.
    CpuPlatform.current_device = lambda platform: NAME  # type: ignore[assignment]
    base.get_device_name = lambda: NAME
    # Stands for `is_cuda` in the head, so that it takes the GPU's products and tile sizes.
    projection._widens_in_products = lambda hidden, weight: (
        hidden.dtype == weight.dtype == torch.bfloat16 and hidden.device == device.DEVICE
    )
    tiles._CPU_SIZES = tiles._ACCELERATOR_SIZES


class OnDevice:
    """A mixin. `verl_module` is the module of the engine that follows it."""

    verl_module: str
    model_config: Any

    def __init__(self, **configs: Any) -> None:
        _make_it_current()
        super().__init__(**configs)

    def to(self, device: str, **parts: bool) -> None:
        with mock.patch.object(importlib.import_module(self.verl_module), "get_device_name", lambda: NAME):
            super().to(device, **parts)

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with device.readable():
            super().save_checkpoint(*arguments, **options)

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        before = device.counts.copy()
        output = super().forward_backward_batch(data, loss_function, forward_only=forward_only)
        if file := os.environ[environment.COUNTS]:
            about = {"rank": torch.distributed.get_rank(), "model": self.model_config.path, "trains": not forward_only}
            about["node"] = os.environ.get("RAY_RAYLET_PID")
            spent = {name: device.counts[name] - before[name] for name in device.COUNTED}
            with open(file, "a") as lines:
                lines.write(json.dumps(about | spent) + "\n")
        return output
