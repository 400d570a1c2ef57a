"""The GPUs that a run is measured against."""

import torch
from omegaconf import DictConfig

from verl_opd.config.lookups import is_on_cpu

GIB = 2**30
# CUDA's context, NCCL, a sleeping engine and the allocator's gaps are not in the estimate.
_USABLE_SHARE, _RESERVED = 0.95, 3 * GIB


def card_of(config: DictConfig) -> float | None:
    """Its bytes, as stated, or else those of the smallest one here."""
    if stated := config.trainer.gpu_memory_gb:
        return float(stated * GIB)
    if is_on_cpu(config) or not torch.cuda.is_available():
        return None
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))


def usable(card: float) -> float:
    return max(1.0, card * _USABLE_SHARE - _RESERVED)


def usable_in_share(card: float, share: float) -> float:
    """By an engine with that `gpu_memory_utilization`."""
    return max(1.0, share * card - _RESERVED)
