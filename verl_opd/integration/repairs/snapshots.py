"""Between the updates of a batch, `separate_async` sets the weights aside and scores with the old ones. Patch 0020.

On FSDP2, verl takes `.cpu()` of each shard, which is no copy where the shard is offloaded. Restoring the old weights
then overwrites those that were set aside.
"""

import functools
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from verl.utils import fsdp_utils

from verl_opd.integration.repairs.faults import found


@functools.cache
def repair_snapshots() -> None:
    save, load = fsdp_utils.fsdp2_sharded_save_to_cpu, fsdp_utils.fsdp2_sharded_load_from_cpu

    def save_a_copy(model: Any) -> Any:
        model.reshard()  # after a forward pass, the root may still hold its whole parameters
        shards, sharding = save(model)
        for name, parameter in model.named_parameters():
            saved, placement = shards[name]
            if found("a snapshot that is no copy", _shares_memory(saved, parameter.detach())):
                shards[name] = saved.clone(), placement
        return shards, sharding

    def load_into_the_shards(model: Any, *snapshot: Any) -> None:
        model.reshard()
        load(model, *snapshot)

    fsdp_utils.fsdp2_sharded_save_to_cpu, fsdp_utils.fsdp2_sharded_load_from_cpu = save_a_copy, load_into_the_shards


def _shares_memory(saved: Tensor, parameter: Tensor) -> bool:
    shard = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    return saved.numel() > 0 and saved.untyped_storage().data_ptr() == shard.untyped_storage().data_ptr()
