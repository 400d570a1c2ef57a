"""Micro-batches for a model whose samples are not packed. verl mixes long rows with short, and counts no padding.

Patch 0032 fixes that for a budget of tokens. A fixed number of rows, and rows that must run alone, are always ours.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.repairs.faults import fails, found
from verl_opd.models.trial import ALONE, PACKED, PADDED

PACKING = "opd_packing"


def group_by_length(lengths: Sequence[int], most_tokens: float, most_rows: int) -> list[list[int]]:
    """The fewest groups of rows that stay within both limits once they are padded. The longest come first."""
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if groups and len(groups[-1]) < most_rows and (len(groups[-1]) + 1) * lengths[groups[-1][0]] <= most_tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def split_to(groups: list[list[int]], count: int) -> list[list[int]]:
    """Halves the fullest groups until there are `count`."""
    groups = list(groups)
    while len(groups) < count:
        fullest = max(groups, key=len)
        place, half = groups.index(fullest), len(fullest) // 2
        groups[place : place + 1] = [fullest[:half], fullest[half:]]
    return groups


def _counts_padding(split: Callable[..., Any]) -> bool:
    """Two long rows fill the budget, and so do the short ones together."""
    rows = [torch.zeros(length, dtype=torch.long) for length in ([1] * 8 + [8]) * 2]
    data = tensordict_utils.get_tensordict({"input_ids": torch.nested.as_nested_tensor(rows, layout=torch.jagged)})
    tensordict_utils.assign_non_tensor(data, use_dynamic_bsz=True, use_remove_padding=False, max_token_len_per_gpu=16)
    _, groups = split(data=data, same_micro_num_in_dp=False)
    return len(groups) == 2 and [8, 17] in map(sorted, groups)


@functools.cache
def sort_padded_micro_batches() -> None:
    split, join = transformer_impl.prepare_micro_batches, transformer_impl.postprocess_batch_func
    is_faulty = found("uncounted padding", fails(lambda: _counts_padding(split)))

    def split_by_length(data: Any, dp_group: Any = None, **options: Any) -> Any:
        setting = functools.partial(tensordict_utils.get_non_tensor_data, data, default=None)
        has_padded_budget = setting("use_dynamic_bsz") and setting("use_remove_padding") is False
        if setting(PACKING) in (None, PACKED) or (setting(PACKING) == PADDED and has_padded_budget and not is_faulty):
            return split(data=data, dp_group=dp_group, **options)
        tokens, rows = setting("max_token_len_per_gpu"), len(data)
        if not setting("use_dynamic_bsz"):
            tokens, rows = torch.inf, setting("micro_batch_size_per_gpu")
        lengths = data["input_ids"].offsets().diff().tolist()
        groups = group_by_length(lengths, tokens, 1 if setting(PACKING) == ALONE else rows)
        count = torch.tensor(len(groups), device=get_device_id())
        dist.all_reduce(count, op=dist.ReduceOp.MAX, group=dp_group)  # FSDP's collectives need every rank in each
        groups = split_to(groups, int(count))
        return [tensordict_utils.index_select_tensor_dict(data, group) for group in groups], groups

    def join_in_order(output_lst: Any, indices: Any, data: Any) -> Any:
        if indices is not None:  # verl restores the rows' order only under this flag
            data = data.copy()
            tensordict_utils.assign_non_tensor(data, use_dynamic_bsz=True)
        return join(output_lst=output_lst, indices=indices, data=data)

    transformer_impl.prepare_micro_batches, transformer_impl.postprocess_batch_func = split_by_length, join_in_order
