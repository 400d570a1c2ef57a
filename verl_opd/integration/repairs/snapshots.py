"""FSDP2's snapshot of the old policy. Patch 0020."""

import functools
from typing import Any

import torch
from verl.utils import fsdp_utils


@functools.cache
def repair_snapshots() -> None:
    """Between the updates of a batch, `separate_async` sets the weights aside and scores with the old ones.

    On FSDP2, verl takes `.cpu()` of each shard, which is no copy where the shard is offloaded. Restoring the old
    weights then overwrites those that were set aside.
    """
    save, load = fsdp_utils.fsdp2_sharded_save_to_cpu, fsdp_utils.fsdp2_sharded_load_from_cpu

    def save_a_copy(model: Any) -> Any:
        model.reshard()  # after a forward pass, the root still holds its whole parameters
        shards, layout = save(model)
        for name, parameter in model.named_parameters():
            if parameter.device == torch.device("cpu"):
                shards[name] = shards[name][0].clone(), shards[name][1]
        return shards, layout

    def load_into_the_shards(model: Any, *snapshot: Any) -> None:
        model.reshard()
        load(model, *snapshot)

    fsdp_utils.fsdp2_sharded_save_to_cpu, fsdp_utils.fsdp2_sharded_load_from_cpu = save_a_copy, load_into_the_shards
