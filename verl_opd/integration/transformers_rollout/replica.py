"""verl's two handles on a transformers server: the replica that starts it, and the sender of its weights."""

import os
from collections.abc import Iterable
from typing import Any

import ray
import torch
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutMode, RolloutReplica
from verl.workers.rollout.utils import ensure_async_iterator

from verl_opd.integration.transformers_rollout.server import TransformersServer
from verl_opd.models.adapters import lora_scale

_BUCKET_BYTES = 32 << 20  # small, so that each reuses the pages of the last


def _server_name(replica_rank: int, suffix: str = "") -> str:
    return f"transformers_server_{replica_rank}{suffix}"


def _for_ray(weight: torch.Tensor) -> Any:
    """Ray copies an array once, and pickles a tensor, which takes several copies. NumPy has no bf16."""
    copy = weight.detach().clone()  # its sender may change it, and a view would be pickled with all of its storage
    return copy.numpy() if copy.dtype == torch.float32 else copy


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        name = _server_name(self.replica_rank, self.name_suffix)
        actor = ray.remote(TransformersServer).options(name=name, num_cpus=0, max_concurrency=1_000_000)
        server = actor.remote(self.config, self.model_config, self.replica_rank)
        await server.ready.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def init_colocated(self, resource_pool: Any) -> None:
        # A teacher never takes new weights, so it needs none of the workers that receive them.
        self.rollout_mode = RolloutMode.COLOCATED
        await self.launch_servers()

    async def _nothing_to_do(self, **options: Any) -> None:
        """There is no device memory to hand back, and no cache outlives its batch."""

    wake_up = sleep = clear_kv_cache = release_kv_cache = resume_kv_cache = _nothing_to_do
    start_profile = stop_profile = _nothing_to_do


class WeightSender(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None) -> None:
        super().__init__(config, model_config, device_mesh)
        # A replica is one rank wide, so a trainer rank feeds the server with its own number.
        self.replica_rank = int(os.environ["RANK"]) if replica_rank is None else replica_rank

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], wire_format: str = "named_tensors", **options: Any
    ) -> None:
        server = ray.get_actor(_server_name(self.replica_rank))
        adapter = options.get("peft_config") if options.get("base_sync_done") else None
        if adapter:
            await server.load_adapter.remote(dict(weights), lora_scale(adapter))
        else:
            bucket: dict[str, Any] = {}
            async for name, weight in ensure_async_iterator(weights):
                bucket[name] = _for_ray(weight)
                if sum(tensor.nbytes for tensor in bucket.values()) >= _BUCKET_BYTES:
                    await server.load_weights.remote(bucket)
                    bucket = {}
            await server.load_weights.remote(bucket)
        await server.set_version.remote(options.get("global_steps"))

    async def resume(self, tags: list[str]) -> None:
        """Nothing was released."""

    async def release(self) -> None:
        """There is no device memory to hand back."""
