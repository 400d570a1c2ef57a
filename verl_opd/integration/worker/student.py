"""verl's training worker, with counts and passes that leave out the rows that have nothing to learn."""

import math

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id
from verl.workers.engine_workers import TrainingWorker

from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.worker.diagnostics import LIVE, count_keys, counts_by_kind

# If set, masked rows are dropped, down to a multiple of this many on each rank.
ROWS_MULTIPLE = "opd_rows_multiple"


class StudentWorker(TrainingWorker):
    def train_batch(self, data: TensorDict) -> TensorDict:
        index = ResponseIndex(data)
        is_live, counts = index.row_tokens > 0, counts_by_kind(index)
        summed = self._over_ranks(torch.stack(list(counts.values())), dist.ReduceOp.SUM)
        totals = dict(zip(counts, summed.tolist(), strict=True))
        # verl's count of sequences includes its own padding rows.
        tensordict_utils.assign_non_tensor(data, **totals, global_batch_size=totals[count_keys(LIVE)[0]])
        if multiple := tensordict_utils.get(data, ROWS_MULTIPLE, default=None):
            data = self._without_masked_rows(data, is_live, multiple)
        return super().train_batch(data)

    def _without_masked_rows(self, data: TensorDict, is_live: Tensor, multiple: int) -> TensorDict:
        """Ranks must run equally many micro-batches, so those with fewer live rows keep their shortest masked ones."""
        most = int(self._over_ranks(is_live.sum(), dist.ReduceOp.MAX))
        order = data["input_ids"].offsets().diff().masked_fill(is_live, 0).argsort(stable=True)
        kept = order[: math.ceil(max(1, most) / multiple) * multiple].sort().values
        return tensordict_utils.index_select_tensor_dict(data, kept)

    def _over_ranks(self, counts: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
        counts = counts.to(get_device_id())
        dist.all_reduce(counts, op=operation, group=self.engine.get_data_parallel_group())
        return counts
