"""Puts the transformers rollout on the second device."""

import os
from typing import Any

import torch

from stand_ins import device, environment


def install(server: Any) -> None:
    load = server.TransformersServer._load

    def load_onto_the_device(self: Any, model_config: Any, dtype: torch.dtype) -> None:
        """This runs in the one thread that works on the model."""
        device.install()
        self._device = device.DEVICE
        # Stands for a GPU's default `rollout.dtype`, which hardware=cpu replaces.
        load(self, model_config, torch.bfloat16 if os.environ[environment.BF16] else dtype)

    server.TransformersServer._load = load_onto_the_device
