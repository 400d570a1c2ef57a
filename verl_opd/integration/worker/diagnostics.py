"""The metrics of one micro-batch, scaled so that verl's sums give exact means over the whole mini-batch."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from verl.utils.metric import AggregationType, Metric
from verl.utils.tensordict_utils import get_non_tensor_data

from verl_opd.core.symbols import SharedVocabulary
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.worker.seats import Seats

# The kinds of tokens that a mean is taken over.
LIVE, ON_POLICY, GIVEN = "live", "on_policy", "given"
TAUGHT, ON_POLICY_TAUGHT, GIVEN_TAUGHT = "taught", "on_policy_taught", "given_taught"
_OUTSIDE_ACTOR = ("on_policy/", "off_policy/")


def _rows_by_kind(index: ResponseIndex) -> dict[str, Tensor]:
    live = index.row_tokens > 0
    taught, on_policy = live & index.taught_rows, live & index.on_policy_rows
    kinds = {LIVE: live, TAUGHT: taught, ON_POLICY: on_policy, ON_POLICY_TAUGHT: on_policy & taught}
    return kinds | {GIVEN: live & ~on_policy, GIVEN_TAUGHT: taught & ~on_policy}


def count_keys(kind: str) -> tuple[str, str]:
    """Keys of a mini-batch: of all its ranks, the rows and the tokens of this kind."""
    return f"opd_{kind}_rows", f"opd_{kind}_tokens"


def counts_by_kind(index: ResponseIndex) -> dict[str, Tensor]:
    return {
        key: counted.sum()
        for kind, rows in _rows_by_kind(index).items()
        for key, counted in zip(count_keys(kind), (rows, rows * index.row_tokens), strict=True)
    }


def settle_kinds(metrics: dict[str, Any]) -> None:
    """verl has averaged over all mini-batches. This leaves out those with no token of a metric's kind."""
    marked = {name: metrics.pop(name) for name in [name for name in metrics if name.startswith("actor/@")]}
    for key, value in marked.items():
        kind, _, name = key.removeprefix("actor/").partition(":")
        if not name:
            continue
        name = name if name.startswith(_OUTSIDE_ACTOR) else f"actor/{name}"
        if presence := marked[f"actor/{kind}"]:
            metrics[name] = value if name.endswith(("_min", "_max")) else value / presence
        else:
            metrics.pop(name, None)


@dataclass(frozen=True)
class _Kind:
    tokens: Tensor
    per_row: float
    per_token: float
    is_present: bool


class Diagnostics:
    """Which keys come out depends on the run alone, never on the data: ranks must agree on them."""

    def __init__(self, index: ResponseIndex, totals: dict[str, Any], has_given_answers: bool) -> None:
        self._index, self._has_given_answers = index, has_given_answers
        self._kinds: dict[str, _Kind] = {}
        for kind, rows in _rows_by_kind(index).items():
            keys = zip(count_keys(kind), ("global_batch_size", "batch_num_tokens"), strict=True)
            counts = [get_non_tensor_data(index.data, key, totals[otherwise]) for key, otherwise in keys]
            per_row, per_token = (totals["dp_size"] / max(1, count) for count in counts)
            self._kinds[kind] = _Kind(rows[index.rows], per_row, per_token, counts[0] > 0)
        self._metrics: dict[str, tuple[str, Metric]] = {}
        self._on_device: list[tuple[Metric, Tensor]] = []
        self._clamped = torch.zeros_like(self._kinds[LIVE].tokens)

    def add(self, name: str, metric: Metric, kind: str = LIVE) -> None:
        self._metrics[name] = kind, metric

    def _add_later(self, name: str, aggregation: AggregationType, value: Tensor, kind: str) -> None:
        """`metrics` fetches all the values at once, where verl's Metric would wait for the device for each."""
        self.add(name, metric := Metric(aggregation), kind)
        self._on_device.append((metric, value.detach().reshape(())))

    def add_share_of_total(self, name: str, value: Tensor, kind: str = LIVE) -> None:
        self._add_later(name, AggregationType.SUM, value, kind)

    def add_token_mean(self, name: str, values: Tensor, kind: str) -> None:
        self.add_share_of_total(name, self._sum(values, kind) * self._kinds[kind].per_token, kind)

    def add_row_mean(self, name: str, values: Tensor, kind: str) -> None:
        """`values` are summed along each row."""
        self.add_share_of_total(name, self._sum(values, kind) * self._kinds[kind].per_row, kind)

    def add_mean_at_ends(self, name: str, values: Tensor, kind: str) -> None:
        self.add_row_mean(name, values.masked_fill(~self._index.is_last, 0), kind)

    def _sum(self, values: Tensor, kind: str) -> Tensor:
        return values.detach().masked_fill(~self._kinds[kind].tokens, 0).sum()

    def add_range(self, name: str, values: Tensor, kind: str) -> None:
        # With one idle token more, since a micro-batch may have no live one.
        values, idle = pad(values.detach(), (0, 1)), ~pad(self._kinds[kind].tokens, (0, 1))
        self._add_later(f"{name}_min", AggregationType.MIN, values.masked_fill(idle, math.inf).min(), kind)
        self._add_later(f"{name}_max", AggregationType.MAX, values.masked_fill(idle, -math.inf).max(), kind)

    def note_clamped(self, touched: Tensor) -> None:
        self._clamped |= touched

    def describe_student(self, outputs: dict[str, Tensor], vocabulary: SharedVocabulary) -> None:
        self.add_token_mean("entropy", outputs["entropy"], ON_POLICY)
        goes_on = ~vocabulary.is_stop(self._index.at_live("responses"))
        self.add_mean_at_ends("distillation/truncated_share", goes_on, ON_POLICY)
        if self._has_given_answers:
            self.add_token_mean("off_policy/nll", -outputs["log_probs"], GIVEN)
            self.add_mean_at_ends("off_policy/truncated_share", goes_on, GIVEN)
            self.add_row_mean("off_policy/response_length", self._kinds[LIVE].tokens, GIVEN)

    def describe_comparison(self, seats: Seats) -> None:
        names = ("topk_reverse_kl", "student_mass", "teacher_mass", "overlap_ratio")
        log_ratios = [seat.log_ratio for seat in seats]
        means = {name: seats.mean_output(name) for name in names}
        means["sampled_reverse_kl"] = -seats.weighted_mean(log_ratios)
        means["loss"] = -seats.weighted_sum(log_ratios)  # until a distillation loss replaces it
        means["sampled_k3"] = seats.weighted_mean([each.clamp(max=20).expm1() - each for each in log_ratios])
        for name, values in means.items():
            self.add_token_mean(f"distillation/{name}", values, ON_POLICY_TAUGHT)
        for name in ("student_mass", "teacher_mass"):
            self.add_range(f"distillation/{name}", means[name], ON_POLICY_TAUGHT)
        stop = seats.weighted_mean([seat.scores.symbols.stop.exp() for seat in seats])
        self.add_mean_at_ends("distillation/teacher_stop_prob", stop, ON_POLICY_TAUGHT)
        self.note_clamped(seats.mean_output("clamped") > 0)

    def describe_divergence(self, per_token: Tensor) -> None:
        self.add_range("distillation/loss", per_token, TAUGHT)
        self.add_token_mean("distillation/loss", per_token, TAUGHT)
        if self._has_given_answers:
            self.add_token_mean("on_policy/loss", per_token, ON_POLICY_TAUGHT)
            self.add_token_mean("off_policy/loss", per_token, GIVEN_TAUGHT)

    def metrics(self) -> dict[str, Metric]:
        """With given answers, each name is marked with its kind until `settle_kinds`."""
        self.add_token_mean("distillation/clamped_share", self._clamped.float(), TAUGHT)
        waiting, values = zip(*self._on_device, strict=True)
        for metric, value in zip(waiting, torch.stack(values).tolist(), strict=True):
            metric.append(value)
        if not self._has_given_answers:
            return {name: metric for name, (_, metric) in self._metrics.items()}
        presence = {
            f"@{kind}": Metric(AggregationType.MEAN, float(each.is_present)) for kind, each in self._kinds.items()
        }
        named = self._metrics.items()
        return presence | {name if kind == LIVE else f"@{kind}:{name}": metric for name, (kind, metric) in named}
