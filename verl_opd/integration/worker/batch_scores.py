"""One seat's scores of one micro-batch: read from the table by each row's id, and laid out as its live tokens."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from verl_opd.core.bounds import Bounds
from verl_opd.core.log_probs import ABSENT, NO_ID, bound_impossible
from verl_opd.core.symbols import SymbolScores, at_tokens
from verl_opd.integration.batch.batch_layout import NO_TEACHER
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.training.scores import RowScores, ScoreTable, joined


class BatchScores:
    def __init__(self, table: ScoreTable, index: ResponseIndex, topk: int, seat: int) -> None:
        self._table, self.index, self._topk = table, index, topk
        self.seat, self.teachers = seat, index.teachers[seat]

    @cached_property
    def _rows(self) -> list[RowScores | None]:
        """None for a row with no teacher or no live token."""
        rows = zip(self.index.row_ids, self.teachers, self.index.counts, strict=True)
        return [
            self._table.get(row, teacher, count) if count and teacher != NO_TEACHER else None
            for row, teacher, count in rows
        ]

    @cached_property
    def symbols(self) -> SymbolScores:
        """[N, ...] on the device."""
        return self._joined([row.symbols if row else None for row in self._rows])

    def _joined(self, parts: list[SymbolScores | None]) -> SymbolScores:
        rows = zip(parts, self.index.counts, strict=True)
        return joined([part or self._of_no_teacher(count) for part, count in rows], self.index.device)

    def _of_no_teacher(self, count: int) -> SymbolScores:
        """Nothing counts these, but they are computed on with the other rows'."""
        zeros, shape = torch.zeros(count), (count, self._topk)
        ids = torch.full(shape, NO_ID, dtype=torch.int32)
        return SymbolScores(ids, torch.full(shape, ABSENT), zeros, zeros, zeros + ABSENT, zeros)

    def at(self, slots: Tensor) -> SymbolScores:
        return _at(self.symbols, slots)

    def chosen_at(self, slots: Tensor) -> SymbolScores:
        """For live tokens of rows whose server has scored the student's top k."""
        return _at(self._joined([row.chosen if row else None for row in self._rows]), slots)

    def set_target(self, slots: Tensor, target: SymbolScores) -> None:
        """For this micro-batch alone. The table keeps its floors for the next update."""

        def put(values: Tensor, new: Tensor) -> Tensor:
            return values.index_put((slots,), new.to(values.dtype))

        now = self.symbols
        self.symbols = replace(
            now,
            log_probs=put(now.log_probs, target.log_probs),
            tail=put(now.tail, target.tail),
            sampled=put(now.sampled, target.sampled),
        )

    def log_probs(self) -> Tensor:
        """[N], of the answers' own tokens."""
        return bound_impossible(self.symbols.sampled)

    def entropy(self) -> Tensor:
        """0 for a teacher that has not been asked for it, whose rows no function then reads."""
        rows = zip((row.symbols.entropy if row else None for row in self._rows), self.index.counts, strict=True)
        parts = [torch.zeros(count) if entropy is None else entropy for entropy, count in rows]
        return torch.cat(parts).to(self.index.device, non_blocking=True)

    def _of_teacher(self, teacher: int) -> list[RowScores | None]:
        return [row if each == teacher else None for row, each in zip(self._rows, self.teachers, strict=True)]

    def hidden_states(self, teacher: int, slots: Tensor) -> Tensor:
        """[n, H] on the device, for live tokens of this teacher's rows."""
        weight = self._table.head_weights[teacher]
        hidden = weight.new_empty((len(self.index.rows), weight.shape[1]))
        for row, place in zip(self._of_teacher(teacher), self.index.split(hidden), strict=True):
            if row:
                assert row.hidden is not None
                place.copy_(row.hidden)
        return hidden[slots]

    def bounds(self, teacher: int) -> tuple[Tensor, list[Bounds]]:
        """The slots of the rows of a teacher with another tokenizer, and their bounds on the host."""
        parts = [row.bounds for row in self._of_teacher(teacher) if row and row.bounds]
        is_teachers = torch.tensor([each == teacher for each in self.teachers], device=self.index.device)
        return is_teachers[self.index.rows].nonzero()[:, 0], [Bounds.none(self._topk), *parts]


def _at(scores: SymbolScores, slots: Tensor) -> SymbolScores:
    scores = at_tokens(scores, slots)
    return replace(scores, ids=scores.ids.long())
