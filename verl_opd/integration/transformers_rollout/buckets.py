"""Weights in the form in which Ray carries them fastest."""

import warnings
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from verl.workers.rollout.utils import ensure_async_iterator

_BUCKET_BYTES = 32 << 20  # small, so that each reuses the pages of the last


@dataclass(frozen=True)
class Parcel:
    """Arrives as a tensor on the host. Ray copies an array once, and pickles a tensor, which takes several copies."""

    array: np.ndarray
    dtype: torch.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (self.array, self.dtype)


def packed(weight: Tensor) -> Parcel:
    copy = weight.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)  # its sender may change it
    return Parcel((copy.view(torch.int16) if copy.dtype == torch.bfloat16 else copy).numpy(), copy.dtype)


def _unpacked(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).view(dtype)


async def buckets_of(weights: Any) -> AsyncIterator[dict[str, Parcel]]:
    """`weights` yields names and tensors, at once or asynchronously."""
    bucket: dict[str, Parcel] = {}
    async for name, weight in ensure_async_iterator(weights):
        bucket[name] = packed(weight)
        if sum(parcel.array.nbytes for parcel in bucket.values()) >= _BUCKET_BYTES:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket
