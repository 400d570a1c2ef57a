"""Puts the transformers rollout on the second device."""

import os
from typing import Any

import ray
import torch

from stand_ins import device, environment


def _place(_: object = None) -> tuple[str, str]:
    return ray.get_runtime_context().get_node_id(), os.environ.get("CUDA_VISIBLE_DEVICES", "")


def check_placement(replica: Any) -> None:
    """Stands for the memory of a GPU, which a server frees only for the rank that it shares it with."""
    update = replica.WeightSender.update_weights

    async def update_on_the_same_device(self: Any, *arguments: Any, **options: Any) -> None:
        if (servers := await self._server.__ray_call__.remote(_place)) != _place():
            raise RuntimeError(f"The server of replica {self.replica_rank} is on {servers}, and not on {_place()}.")
        await update(self, *arguments, **options)

    replica.WeightSender.update_weights = update_on_the_same_device


def install(server: Any) -> None:
    load = server.TransformersServer._load

    def load_onto_the_device(self: Any, model_config: Any, dtype: torch.dtype) -> None:
        """This runs in the one thread that works on the model."""
        device.install()
        self._device = device.DEVICE
        # Stands for a GPU's default `rollout.dtype`, which hardware=cpu replaces.
        load(self, model_config, torch.bfloat16 if os.environ[environment.BF16] else dtype)

    server.TransformersServer._load = load_onto_the_device
