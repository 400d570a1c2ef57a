"""What the teachers said of each answer, by the row's id and the teacher, from their scoring until the update.

Local teachers, servers and teachers with another tokenizer all fill the same table. An entry has one value for each
live token of its row, so nothing is padded. A row that a teacher has not scored has no entry.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from verl_opd.core.bounds import Bounds
from verl_opd.core.symbols import SymbolScores
from verl_opd.teachers.alignment.projection import Tally

RowId = str  # stays with a row however its batch is ordered or split


@dataclass(frozen=True)
class RowScores:
    """One teacher on one answer, on the host."""

    symbols: SymbolScores  # of a teacher with another tokenizer, the floors
    hidden: Tensor | None = None  # [T, H], its last hidden states, if the loss needs its whole distribution
    chosen: SymbolScores | None = None  # of a server, at the student's top k
    bounds: Bounds | None = None  # of a teacher with another tokenizer, beside the floors
    tally: Tally | None = None  # how well that teacher's tokens met the student's

    @property
    def tokens(self) -> int:
        return len(self.symbols.sampled)

    def symptom(self, vocabulary_size: int) -> str | None:
        """What shows that the teacher's weights are lost or broken."""
        symbols = self.symbols
        if symbols.log_probs.isnan().any() or symbols.sampled.isnan().any() or symbols.tail.isnan().any():
            return "NaN"
        if (symbols.peak < 1e-3 - math.log(vocabulary_size)).all():
            return "uniform: every token is equally likely throughout an answer"
        return None


class ScoreTable:
    """A teacher goes by its index in the run's list of them."""

    def __init__(self) -> None:
        self._entries: dict[tuple[RowId, int], RowScores] = {}
        self.head_weights: dict[int, Tensor] = {}  # [V, H] on the device, of each teacher whose states are kept

    def add(self, row: RowId, teacher: int, scores: RowScores) -> None:
        self._entries[row, teacher] = scores

    def get(self, row: RowId, teacher: int, tokens: int) -> RowScores:
        """`tokens` is how many live tokens the reader finds in that row."""
        scores = self._entries.get((row, teacher))
        if scores is None:
            raise LookupError(f"Teacher {teacher} has not scored the row {row}.")
        if scores.tokens != tokens:
            raise LookupError(f"The row {row} has {tokens} live tokens, and teacher {teacher} scored {scores.tokens}.")
        return scores

    def __iter__(self) -> Iterator[tuple[RowId, int, RowScores]]:
        return ((row, teacher, scores) for (row, teacher), scores in self._entries.items())

    def without_top_k(self) -> "ScoreTable":
        """A view with a few numbers a token, of which a rank can join all its rows."""
        table = ScoreTable()
        for row, teacher, scores in self:
            symbols = scores.symbols
            table.add(
                row, teacher, RowScores(replace(symbols, ids=symbols.ids[:, :0], log_probs=symbols.log_probs[:, :0]))
            )
        return table

    def keep_only(self, rows: Collection[RowId]) -> None:
        self._entries = {(row, teacher): scores for row, teacher, scores in self if row in rows}

    def clear(self) -> None:
        self._entries.clear()
        self.head_weights.clear()


def compact(scores: SymbolScores) -> SymbolScores:
    """In the types in which scores are stored and sent: int32 and fp32."""
    values = (scores.log_probs, scores.tail, scores.sampled, scores.stop, scores.peak)
    entropy = None if scores.entropy is None else scores.entropy.float()
    return replace(SymbolScores(scores.ids.int(), *(each.float() for each in values)), entropy=entropy)


def joined(parts: Sequence[SymbolScores], device: torch.device) -> SymbolScores:
    """End to end on the device, without their entropies."""

    def join(values: list[Tensor]) -> Tensor:
        return torch.cat(values).to(device, non_blocking=True)

    return SymbolScores(
        ids=join([part.ids for part in parts]),
        log_probs=join([part.log_probs for part in parts]),
        tail=join([part.tail for part in parts]),
        sampled=join([part.sampled for part in parts]),
        stop=join([part.stop for part in parts]),
        peak=join([part.peak for part in parts]),
    )
