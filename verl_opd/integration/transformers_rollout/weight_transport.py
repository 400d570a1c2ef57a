"""Carries new weights to rollout servers that stand alone, as NCCL does on GPUs."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from verl_opd.config.lookups import CPU_WEIGHT_TRANSPORT
from verl_opd.whole_file import replace_when_whole


@CheckpointEngineRegistry.register(CPU_WEIGHT_TRANSPORT)
class FileTransport(CheckpointEngine):
    """A CPU run lives on one machine, so a temporary file serves."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._is_master = is_master

    def prepare(self) -> dict[str, Any]:
        return {"folder": tempfile.mkdtemp(prefix="verl-opd-weights-")} if self._is_master else {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        folder = metadata[0]["folder"]
        return {"folder": [folder] * actor_wg_world_size}, {"folder": [folder] * rollout_world_size}

    def init_process_group(self, folder: str) -> None:
        self._file = Path(folder) / "weights.pt"

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        gathered = dict(weights)  # every rank takes part in gathering the shards
        if self._is_master:
            with replace_when_whole(self._file) as draft, open(draft, "wb") as file:
                torch.save(gathered, file)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        while not self._file.exists():
            await asyncio.sleep(0.02)
        for named_weight in torch.load(self._file, weights_only=True, mmap=True).items():
            yield named_weight

    def finalize(self) -> None:
        if self._is_master:
            shutil.rmtree(self._file.parent)
