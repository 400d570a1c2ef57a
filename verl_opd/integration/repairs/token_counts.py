"""Megatron's `calculate_per_token_loss` divides the gradient by the sum of the token counts that the ranks report.

Under context parallelism, verl has each rank report its share rounded down.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from verl.utils.device import get_device_id

from verl_opd.integration.repairs.faults import found


def count_every_token(engine: Any) -> None:
    from megatron.core.parallel_state import get_context_parallel_group

    if engine.engine_config.context_parallel_size == 1:
        return
    finish = engine.postprocess_micro_batch_func

    def finish_with_exact_count(output: Any, data: Any, **options: Any) -> Any:
        loss, *count, results = finish(output, data, **options)
        if not count:
            return loss, results
        return loss, with_remainder(count[0], len(data["input_ids"].values()), get_context_parallel_group()), results

    engine.postprocess_micro_batch_func = finish_with_exact_count


def with_remainder(share: Tensor, tokens: int, group: dist.ProcessGroup) -> Tensor:
    """The first ranks add what the group's shares lack of the micro-batch's `tokens`."""
    reported = share.to(get_device_id(), copy=True)
    dist.all_reduce(reported, group=group)
    lacking = tokens - int(reported)
    if found("a token count rounded down", 0 < lacking < group.size()):
        return share + (group.rank() < lacking)
    return share
