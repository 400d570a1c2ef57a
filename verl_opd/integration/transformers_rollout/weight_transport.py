"""Carries new weights to rollout servers that stand alone. verl's own transports need cupy, vLLM or RDMA."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
from ray.util.queue import Queue
from torch import Tensor
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from verl_opd.config.lookups import RAY_WEIGHT_TRANSPORT
from verl_opd.integration.transformers_rollout.buckets import buckets_of

_BUCKETS_AHEAD = 2


@CheckpointEngineRegistry.register(RAY_WEIGHT_TRANSPORT)
class RayTransport(CheckpointEngine):
    """The first rank puts each bucket into Ray's object store once, and tells every receiver through its queue."""

    def __init__(self, bucket_size: int, is_master: bool | None = None) -> None:
        # verl tells only the trainer's ranks whether they are the master.
        self._inbox = Queue(_BUCKETS_AHEAD, actor_options={"num_cpus": 0}) if is_master is None else None
        self._receivers: list[Queue] = []

    def prepare(self) -> dict[str, Any]:
        return {"inbox": self._inbox}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        inboxes = [each["inbox"] for each in metadata[actor_wg_world_size:]]
        return {"receivers": [inboxes] + [[]] * (actor_wg_world_size - 1)}, {"receivers": [[]] * rollout_world_size}

    def init_process_group(self, receivers: list[Queue]) -> None:
        self._receivers = receivers

    async def send_weights(self, weights: Iterable[tuple[str, Tensor]], global_steps: int | None = None) -> None:
        if not self._receivers:
            deque(weights, maxlen=0)  # every rank takes part in gathering the shards
            return
        async for bucket in buckets_of(weights):
            await self._announce([ray.put(bucket)])  # in a list, so that the queues get the reference alone
        await self._announce([])

    async def _announce(self, references: list[Any]) -> None:
        await asyncio.gather(*(inbox.put_async(references) for inbox in self._receivers))

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        assert self._inbox is not None
        while references := await self._inbox.get_async():
            for named_weight in (await references[0]).items():
                yield named_weight

    def finalize(self) -> None:
        """The queues serve the next update too."""
