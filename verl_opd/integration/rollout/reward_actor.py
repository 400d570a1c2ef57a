"""The reward worker as a Ray actor that outlives a reward which freezes or ends its process.

No time limit inside a process stops a regular expression that holds the GIL, or an async function that blocks the
event loop. Such a process ends itself. Ray starts another, and sends it the calls that were unanswered.
"""

import asyncio
import faulthandler
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from omegaconf import DictConfig
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.experimental.reward_loop.reward_loop import RewardLoopManager

from verl_opd.integration.cluster.worker_warnings import forward_warnings
from verl_opd.integration.replacing import replaced
from verl_opd.integration.rollout.reward_worker import RewardWorker
from verl_opd.rewards.failures import RewardFailed

_NAMESPACE = "verl_opd_rewards"
_BEGUN, _BEGUN_ALONE = b"begun", b"begun alone"
_SECONDS_BETWEEN_BEATS, _SECONDS_OF_GRACE = 1.0, 5.0
_STDERR = 2
_FAILURE = "opd_failure"


class RewardActor(RewardWorker):
    """The manager makes a subclass that sets `config`: Ray does not keep so large an argument for a restart."""

    config: DictConfig

    def __init__(self, reward_router_address: str | None = None) -> None:
        forward_warnings(self.config.verl_opd.launch_marker)
        super().__init__(self.config, reward_router_address)
        self._alone = asyncio.Lock()
        self._calls = 0
        self._next_beat: asyncio.TimerHandle | None = None

    async def compute_score(self, data: Any) -> dict[str, Any]:
        return await self._score(data, ray.get_runtime_context().get_task_id())

    async def compute_score_batch(self, data: Any) -> list[dict[str, Any]]:
        """For a colocated reward model. verl would lose the whole batch to one failure."""
        call = ray.get_runtime_context().get_task_id()

        async def score(row: int) -> dict[str, Any]:
            try:
                reward, failure = (await self._score(data[row : row + 1], f"{call}/{row}"))["reward_score"], ""
            except RewardFailed as error:
                reward, failure = math.nan, str(error)
            return {"reward_score": reward, "reward_extra_info": {_FAILURE: failure}}

        return await asyncio.gather(*map(score, range(len(data))))

    async def _score(self, data: Any, call: str) -> dict[str, Any]:
        """The calls that a process died over are made again one at a time, to find the one that is to blame."""
        state = internal_kv._internal_kv_get(call, namespace=_NAMESPACE)
        if state == _BEGUN_ALONE:
            limit = f"trainer.max_reward_seconds={self.source.max_seconds:g}"
            raise self.source.failure(f"ended its process, or froze it for more than {limit}")
        if state is None:
            with self._watched(call, _BEGUN):
                return await super().compute_score(data)
        async with self._alone:
            with self._watched(call, _BEGUN_ALONE):
                return await super().compute_score(data)

    @contextmanager
    def _watched(self, call: str, state: bytes) -> Iterator[None]:
        internal_kv._internal_kv_put(call, state, namespace=_NAMESPACE)
        self._calls += 1
        if not self._next_beat:
            self._beat()
        try:
            yield
        finally:
            self._calls -= 1
            internal_kv._internal_kv_del(call, namespace=_NAMESPACE)

    def _beat(self) -> None:
        """faulthandler's timer needs no GIL. It also logs where each thread stood."""
        if self._calls:
            seconds = min(self.source.max_seconds + _SECONDS_OF_GRACE, 1e9)
            faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
            self._next_beat = asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_BEATS, self._beat)
        else:
            faulthandler.cancel_dump_traceback_later()
            self._next_beat = None


class RewardManager(RewardLoopManager):
    failures: list[str]  # for each row of the last batch that a colocated reward model scored; empty if it is sound

    def __init__(self, config: DictConfig, *arguments: Any, **options: Any) -> None:
        with replaced(config.reward, "num_workers", 0):  # verl has no way to name another class for them
            super().__init__(config, *arguments, **options)
        actor = ray.remote(max_restarts=-1, max_task_retries=-1)(
            type("RewardActor", (RewardActor,), {"config": config})
        )
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) > 0]
        self.reward_loop_workers = [
            actor.options(
                name=f"reward_loop_worker_{number}",
                scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[number % len(nodes)], soft=True),
            ).remote(self.reward_router_address)
            for number in range(config.reward.num_workers)
        ]

    def compute_rm_score(self, data: Any) -> Any:
        scored = super().compute_rm_score(data)
        self.failures = scored.non_tensor_batch.pop(_FAILURE).tolist()
        scored.meta_info["reward_extra_keys"] = []
        return scored
