"""The metrics of one micro-batch, scaled so that verl's sums give exact means over the whole mini-batch."""

import math
from typing import Any

import torch
from torch import Tensor
from verl.utils.metric import AggregationType, Metric
from verl.utils.tensordict_utils import get_non_tensor_data

from verl_opd.core.symbols import SharedVocabulary
from verl_opd.integration.batch_layout import TEACHER_SCORES, ResponseLayout

# Keys of a mini-batch: of all its ranks, the rows and tokens that have a teacher.
TAUGHT_ROWS, TAUGHT_TOKENS = "opd_taught_rows", "opd_taught_tokens"


class Diagnostics:
    """Which keys come out depends on the run alone, never on the data: ranks must agree on them."""

    def __init__(self, layout: ResponseLayout, totals: dict[str, Any]) -> None:
        self._layout = layout
        self._per_token = totals["dp_size"] / totals["batch_num_tokens"]
        self._per_row = totals["dp_size"] / totals["global_batch_size"]
        self._per_taught_token, self._per_taught_row = (
            totals["dp_size"] / max(1, get_non_tensor_data(layout.data, key, totals[otherwise]))
            for key, otherwise in ((TAUGHT_TOKENS, "batch_num_tokens"), (TAUGHT_ROWS, "global_batch_size"))
        )
        self._metrics: dict[str, Metric] = {}
        self._clamped = torch.zeros_like(layout.live)
        live = layout.live
        self._is_last = live & (live.cumsum(dim=1) == live.sum(dim=1, keepdim=True))

    def add(self, name: str, metric: Metric) -> None:
        self._metrics[name] = metric

    def add_share_of_total(self, name: str, value: Tensor) -> None:
        self.add(name, Metric(AggregationType.SUM, value))

    def add_token_mean(self, name: str, values: Tensor) -> None:
        self.add_share_of_total(name, values.detach().masked_fill(~self._layout.live, 0).sum() * self._per_token)

    def add_taught_mean(self, name: str, values: Tensor) -> None:
        total = values.detach().masked_fill(~self._layout.taught, 0).sum()
        self.add_share_of_total(name, total * self._per_taught_token)

    def add_row_mean(self, name: str, values: Tensor) -> None:
        self.add_share_of_total(name, values.sum() * self._per_row)

    def add_range(self, name: str, values: Tensor) -> None:
        idle = ~self._layout.taught
        self.add(f"{name}_min", Metric(AggregationType.MIN, values.detach().masked_fill(idle, math.inf).min()))
        self.add(f"{name}_max", Metric(AggregationType.MAX, values.detach().masked_fill(idle, -math.inf).max()))

    def note_clamped(self, touched: Tensor) -> None:
        self._clamped |= touched

    def describe_student(self, outputs: dict[str, Tensor], vocabulary: SharedVocabulary) -> None:
        self.add_token_mean("entropy", outputs["entropy"])
        stopped = vocabulary.is_stop(self._layout.padded("responses"))
        self.add_row_mean("distillation/truncated_share", self._is_last & ~stopped)

    def describe_comparison(self, outputs: dict[str, Tensor], log_ratio: Tensor) -> None:
        share = self._layout.chunks.share
        self.add_taught_mean("distillation/sampled_reverse_kl", share(-log_ratio))
        self.add_taught_mean("distillation/loss", share(-log_ratio))  # until a distillation loss replaces it
        self.add_taught_mean("distillation/sampled_k3", share(log_ratio.clamp(max=20).expm1() - log_ratio))
        for name in ("topk_reverse_kl", "student_mass", "teacher_mass", "overlap_ratio"):
            self.add_taught_mean(f"distillation/{name}", outputs[name])
        for name in ("student_mass", "teacher_mass"):
            self.add_range(f"distillation/{name}", outputs[name])
        stop_probs = self._layout.padded(TEACHER_SCORES["stop"]).exp()
        at_ends = stop_probs.masked_fill(~(self._is_last & self._layout.taught), 0).sum()
        self.add_share_of_total("distillation/teacher_stop_prob", at_ends * self._per_taught_row)
        self.note_clamped(outputs["clamped"] > 0)

    def metrics(self) -> dict[str, Metric]:
        self.add_taught_mean("distillation/clamped_share", self._clamped.float())
        return self._metrics
