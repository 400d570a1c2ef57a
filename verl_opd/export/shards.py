"""Writes the weights a shard at a time, and measures what a cast does to them."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from verl_opd.errors import UserError
from verl_opd.models.tensors import Stored

SHARD_BYTES = 2_000_000_000  # one is held in memory
_AT_ONCE = 1 << 24  # elements


class Rounding:
    """Compares the error of a cast with all that training changed."""

    def __init__(self, untrained: dict[str, Stored]) -> None:
        self._untrained = untrained
        self._error = self._update = self._kept = 0.0
        self._has_all = bool(untrained)

    def add(self, name: str, trained: Tensor, cast: Tensor) -> None:
        start = self._untrained.get(name)
        if start is None or start.header.shape != trained.shape:
            self._has_all = False
            return
        for pieces in zip(*(each.flatten().split(_AT_ONCE) for each in (trained, cast, start.read())), strict=True):
            exact, rounded, before = (piece.float() for piece in pieces)
            self._error += float((rounded - exact).square().sum())
            self._update += float((exact - before).square().sum())
            self._kept += float((rounded - before.to(cast.dtype).float()) @ (exact - before))

    @property
    def share(self) -> float | None:
        """The error's norm over the update's. None if nothing is known of the update."""
        return math.sqrt(self._error / self._update) if self._update else None

    @property
    def undoes_training(self) -> bool:
        """Whether next to nothing of the update, measured along its direction, is left."""
        return self._has_all and self._update > 0 and self._kept < 0.01 * self._update


def headers_as_cast(tensors: dict[str, Stored], dtype: torch.dtype | None, skeleton: Any) -> dict[str, Tensor]:
    """What transformers keeps in fp32, such as a router's bias, stays as it is."""
    kept = [name.rpartition(".")[2] for name, _ in skeleton.named_buffers()] if skeleton else []
    kept += getattr(skeleton, "_keep_in_fp32_modules_strict", None) or ()
    kept += (dtype == torch.float16 and getattr(skeleton, "_keep_in_fp32_modules", None)) or ()
    is_kept = re.compile("|".join(rf"(^|\.){re.escape(name)}(\.|$)" for name in set(kept)) or "$^").search
    return {
        name: stored.header.to(dtype)
        if dtype and stored.header.is_floating_point() and not is_kept(name)
        else stored.header
        for name, stored in tensors.items()
    }


def write_shards(tensors: dict[str, Stored], headers: dict[str, Tensor], folder: Path, rounding: Rounding) -> None:
    shards, size = _shards_of(headers), sum(header.nbytes for header in headers.values())
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    files = files if len(shards) > 1 else ["model.safetensors"]
    with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for file, names in zip(files, shards, strict=True):
            shard = {name: _cast(name, tensors[name].read(), headers[name].dtype, rounding) for name in names}
            save_file(shard, folder / file, metadata={"format": "pt"})
            (folder / file).chmod((folder / "config.json").stat().st_mode)  # safetensors ignores the umask
            bar.update(sum(headers[name].nbytes for name in names))
            del shard
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards_of(headers: dict[str, Tensor]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, header in headers.items():
        if not shards or header.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= header.nbytes
    return shards


def _cast(name: str, trained: Tensor, dtype: torch.dtype, rounding: Rounding) -> Tensor:
    if not (trained.is_floating_point() and trained.element_size() > 1 and trained.numel()):
        return trained
    cast, largest = trained.to(dtype), max(abs(float(end)) for end in trained.aminmax())
    # Some models store an infinite bound as a scalar.
    if math.isnan(largest) or (math.isinf(largest) and trained.dim() > 1):
        raise UserError(f"The student's {name} holds {largest}: its training diverged. Choose an earlier --step.")
    if torch.finfo(dtype).max < largest < math.inf:
        raise UserError(f"The student's {name} reaches {largest:.3g}, beyond {dtype}. Use --dtype bfloat16 or float32.")
    if trained.dtype != dtype:
        rounding.add(name, trained, cast)
    return cast
