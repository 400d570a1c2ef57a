"""The teachers of a micro-batch, seat by seat, and their weighted sums. Each tensor is [N, ...] at the live tokens."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.batch_layout import OLD_SYMBOL_LOG_PROBS, in_seat
from verl_opd.integration.worker.batch_scores import BatchScores


class Seat:
    """At most one teacher for each row, beside the student as that teacher is compared with it."""

    def __init__(self, spec: RunSpec, scores: BatchScores, outputs: Mapping[str, Tensor]) -> None:
        self.scores, self.teachers = scores, spec.seated(scores.seat)
        self._index, self._outputs = scores.index, outputs

    def has(self, name: str) -> bool:
        return in_seat(name, self.scores.seat) in self._outputs

    def output(self, name: str) -> Tensor:
        return self._outputs[in_seat(name, self.scores.seat)]

    def _by_token(self, of_teacher: Callable[[int], float]) -> Tensor:
        of_rows = torch.tensor([of_teacher(teacher) for teacher in self.scores.teachers])
        return of_rows.to(self._index.device, non_blocking=True)[self._index.rows]

    def tokens_of(self, teachers: Collection[int]) -> Tensor:
        return self._by_token(teachers.__contains__)

    @cached_property
    def weights(self) -> Tensor:
        return self._by_token(lambda teacher: float(self.teachers[teacher].weight) if teacher in self.teachers else 0.0)

    @cached_property
    def teacher_log_probs(self) -> Tensor:
        return self.scores.log_probs()

    @property
    def log_probs(self) -> Tensor:
        return self.output("symbol_log_probs")

    @cached_property
    def log_ratio(self) -> Tensor:
        return self.teacher_log_probs - self.log_probs.detach()

    def old_log_probs(self) -> Tensor:
        """The seats differ in them only where bytes are compared, and only then does each have its own."""
        for field in (in_seat(OLD_SYMBOL_LOG_PROBS, self.scores.seat), OLD_SYMBOL_LOG_PROBS):
            if field in self._index.data:
                return self._index.live_outputs(self._index.data[field])
        return self.log_probs.detach()


class Seats:
    def __init__(self, spec: RunSpec, scores: Sequence[BatchScores], outputs: Mapping[str, Tensor]) -> None:
        self.index, self._seats = scores[0].index, [Seat(spec, each, outputs) for each in scores]
        self._is_plain = len(scores) == 1 and all(teacher.weight == 1 for teacher in spec.teachers)

    def __iter__(self) -> Iterator[Seat]:
        return iter(self._seats)

    def __getitem__(self, seat: int) -> Seat:
        return self._seats[seat]

    def weighted_sum(self, values: Sequence[Tensor]) -> Tensor:
        """`values` has an entry for each seat."""
        if self._is_plain:
            return values[0]
        return self._combined([seat.weights for seat in self], values)

    def weighted_mean(self, values: Sequence[Tensor]) -> Tensor:
        """0 where a row has no teacher, if there are several seats."""
        return values[0] if len(values) == 1 else self._combined(self._shares, values)

    def mean_output(self, name: str) -> Tensor:
        return self.weighted_mean([seat.output(name) for seat in self])

    @cached_property
    def _shares(self) -> list[Tensor]:
        weights = torch.stack([seat.weights for seat in self])
        return list(weights / weights.sum(dim=0).clamp(min=torch.finfo(weights.dtype).tiny))

    @staticmethod
    def _combined(factors: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        shaped = (factor.reshape(-1, *[1] * (values[0].dim() - 1)) for factor in factors)
        parts = [factor * each.masked_fill(factor == 0, 0) for factor, each in zip(shaped, values, strict=True)]
        return torch.stack(parts).sum(dim=0)
