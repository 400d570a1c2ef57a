"""Moves the scores of teachers with another tokenizer to the student's tokens, wherever they were computed."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.cells import Folding, MoreCells
from verl_opd.core.symbols import SymbolScores
from verl_opd.integration import batch_layout
from verl_opd.integration.batch_layout import CHUNK_STARTS, TEACHER_ENTROPY, TEACHER_SCORES, ResponseLayout
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projection, Projector


class Tally(NamedTuple):
    """Sums over the tokens of one answer."""

    one_to_one: int
    inside: int
    named_mass: float  # of the tokens that are not inside, since those others have no tail


@dataclass
class HeldCells:
    """What the batch's fields, which are k wide, have no room for. It waits on the CPU until the update."""

    folding: Folding
    by_row: dict[int, MoreCells] = field(default_factory=dict)
    tallies: list[Tally] = field(default_factory=list)

    def add(self, row: int, projection: Projection) -> None:
        self.by_row[row] = more = projection.more
        named_mass = float(-more.tail[~more.is_inside].expm1().sum())
        self.tallies.append(Tally(int(projection.is_one_to_one.sum()), int(more.is_inside.sum()), named_mass))

    def at(self, layout: ResponseLayout, slots: Tensor) -> tuple[SymbolScores, Tensor]:
        """All cells, and whether a token starts inside one of the teacher's, for live tokens of this teacher's rows."""
        rows = batch_layout.row_values(layout.data, batch_layout.ROW)
        more = MoreCells.joined([MoreCells.none(), *(self.by_row[row] for row in rows if row in self.by_row)])
        is_held = torch.tensor([row in self.by_row for row in rows])[layout.rows.cpu()]
        return more.added_to(layout.teacher_scores(slots), (is_held.cumsum(0) - 1)[slots.cpu()])


class ByteTeachers:
    def __init__(self, spec: RunSpec, pairs: dict[int, VocabularyPair], device: torch.device | int) -> None:
        self._spec, self._projectors = spec, {index: Projector(pair) for index, pair in pairs.items()}
        self.foldings = {index: each.folding.to(device) for index, each in self._projectors.items()}

    def align(self, data: TensorDict, scored: dict[str, dict[int, Tensor]]) -> dict[int, HeldCells]:
        """Puts these teachers' rows into `scored`, which holds the local teachers' fields by row."""
        held = {index: HeldCells(folding) for index, folding in self.foldings.items()}
        if not held:
            return held
        names = ("responses", "loss_mask", batch_layout.TEACHER_RESPONSE)
        answers, masks, retold = (data[name].unbind() for name in names)
        arrived = {name: dict(enumerate(data[name].unbind())) for name in TEACHER_SCORES.values() if name in data}
        scored[CHUNK_STARTS] = {row: mask.bool() for row, mask in enumerate(masks)}
        for row, index in enumerate(batch_layout.row_values(data, batch_layout.TEACHER)):
            if index not in held or not (live := masks[row].bool()).any():
                continue
            source = scored if self._spec.teachers[index].placement.in_trainer else arrived
            if TEACHER_SCORES["ids"] not in source:
                continue  # only a pipeline's last stage has a local teacher's scores
            scores = {name: source[its][row] for name, its in TEACHER_SCORES.items()}
            at_its_tokens = SymbolScores(**scores, entropy=source.get(TEACHER_ENTROPY, {}).get(row))
            projection = self._projectors[index].project(
                answers[row][live].tolist(), retold[row].tolist(), at_its_tokens
            )
            held[index].add(row, projection)
            fields = batch_layout.teacher_fields(projection.scores) | {CHUNK_STARTS: projection.starts_chunk}
            for name, values in fields.items():
                whole = values.new_zeros((len(live), *values.shape[1:]))
                scored.setdefault(name, {})[row] = whole.index_put_((live,), values)
        return held
