"""verl's two handles on a transformers server: the replica that starts it, and the sender of its weights."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from verl.plugin.platform import get_platform
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from verl_opd.integration.transformers_rollout.buckets import buckets_of, packed
from verl_opd.integration.transformers_rollout.server import TransformersServer
from verl_opd.models.adapters import lora_scale


def _server_name(replica_rank: int, suffix: str = "") -> str:
    return f"transformers_server_{replica_rank}{suffix}"


def _locator() -> Callable[..., tuple[str, str]]:
    """Gives the node and device of the process that runs it. A nested function travels without importing verl."""
    resource = get_platform().ray_resource_name()

    def locate(worker: object = None) -> tuple[str, str]:
        context = ray.get_runtime_context()
        return context.get_node_id(), str(context.get_accelerator_ids()[resource][0])

    return locate


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        (worker,) = self.workers
        await self._launch_on(*await worker.__ray_call__.remote(_locator()))

    async def init_colocated(self, resource_pool: Any) -> None:
        """A teacher never takes new weights, so it needs none of the workers that receive them."""
        self.rollout_mode = RolloutMode.COLOCATED
        node, bundle = divmod(int(resource_pool.start_bundle_index), resource_pool.store[0])
        in_bundle = ray.remote(_locator()).options(
            num_cpus=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(resource_pool.pgs[node], bundle),
            **get_platform().ray_resource_options(1),
        )
        await self._launch_on(*await in_bundle.remote())

    async def _launch_on(self, node: str, device: str) -> None:
        """The device is reserved already, and Ray may hide all devices from an actor that reserves none."""
        name, platform = _server_name(self.replica_rank, self.name_suffix), get_platform()
        variables = dict.fromkeys(platform.ray_noset_envvars(), "1") | {platform.visible_devices_envvar(): device}
        actor = ray.remote(TransformersServer).options(
            name=name,
            num_cpus=0,
            max_concurrency=1_000_000,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": variables},
        )
        server = actor.remote(self.config, self.model_config, self.replica_rank, platform.device_name)
        await server.ready.remote()
        self.servers, self._server_handle, self._server_address = [server], server, name

    async def _nothing_to_do(self, **options: Any) -> None:
        """No cache outlives its batch, and there is no profiler."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = start_profile = stop_profile = _nothing_to_do


class WeightSender(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int | None = None) -> None:
        super().__init__(config, model_config, device_mesh)
        # A replica is one rank wide, so a trainer rank feeds the server with its own number.
        self.replica_rank = int(os.environ["RANK"]) if replica_rank is None else replica_rank

    @property
    def _server(self) -> Any:
        return ray.get_actor(_server_name(self.replica_rank))

    async def update_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], wire_format: str = "named_tensors", **options: Any
    ) -> None:
        server = self._server
        if adapter := options.get("peft_config") if options.get("base_sync_done") else None:
            await server.load_adapter.remote({name: packed(weight) for name, weight in weights}, lora_scale(adapter))
        else:
            async for bucket in buckets_of(weights):
                await server.load_weights.remote(bucket)
        await server.set_version.remote(options.get("global_steps"))

    async def resume(self, tags: list[str]) -> None:
        await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        await self._server.sleep.remote()
