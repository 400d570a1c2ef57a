"""Moves the scores of teachers with another tokenizer to the student's tokens, wherever they were computed."""

from dataclasses import dataclass, field, replace

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.bounds import Bounds, nearest_target
from verl_opd.core.cells import Folding, score_cells
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, TruncatedForwardKL, topk_outputs
from verl_opd.core.heads.protocol import Head
from verl_opd.core.sampled_tail import SAMPLED_TAIL, reverse_kl_share, tail_term
from verl_opd.core.symbols import SymbolScores
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import OLD_SYMBOL_LOG_PROBS, TEACHER_ENTROPY, TEACHER_SCORES, ResponseIndex
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projector, Tally


@dataclass
class HeldCells:
    """Of one teacher. The batch's fields hold its floors, and the other bounds wait on the CPU until the update."""

    folding: Folding
    topk: int
    has_same_tokens: bool
    by_row: dict[int, Bounds] = field(default_factory=dict)
    tallies: list[Tally] = field(default_factory=list)

    def score(self, head: Head, layout: ResponseIndex, slots: Tensor, sampling: SamplingSpec) -> dict[str, Tensor]:
        """The student's side, at live tokens of this teacher's rows."""
        own_slots, parts = self._of(layout)
        folds = torch.cat([part.folds for part in parts]).to(slots.device)[torch.searchsorted(own_slots, slots)]
        sampled, cells = layout.at_live("responses")[slots], layout.at_live(TEACHER_SCORES["ids"])[slots].long()
        return score_cells(head, sampled, cells, folds, sampling, self.folding)

    def compare(
        self, layout: ResponseIndex, outputs: dict[str, Tensor], choice: DivergenceChoice | TruncatedForwardKL | None
    ) -> None:
        """Gives the layout this teacher's target, and adds to the model's `outputs` what `comparison.compare` gives."""
        slots, parts = self._of(layout)
        floors, bounds = layout.teacher_scores(slots), Bounds.joined(parts).to(slots.device)
        names = ("student_dist", "symbol_log_probs", "overlap_ratio")
        cells, sampled, overlap = (layout.live_outputs(outputs[name])[slots] for name in names)
        student, earlier = replace(floors, log_probs=cells[:, :-1], tail=cells[:, -1], sampled=sampled), sampled
        if OLD_SYMBOL_LOG_PROBS in layout.data:
            earlier = layout.live_outputs(layout.data[OLD_SYMBOL_LOG_PROBS])[slots]
        rows = layout.rows[slots]
        teacher = nearest_target(floors, bounds, student, earlier, rows.diff(prepend=rows[:1] - 1) != 0)
        layout.replace_teacher_scores(slots, teacher)

        found = topk_outputs(student, teacher, overlap, choice)
        if isinstance(choice, DivergenceChoice) and choice.tail == SAMPLED_TAIL and self.has_same_tokens:
            # The guards allow it only at temperature 1, where a symbol's tokens keep their shares of it.
            symbols = self.folding.symbols[layout.at_live("responses")[slots]]
            term = tail_term(student, teacher, symbols, sampled - sampled.detach())
            found["tail_term"] = reverse_kl_share(choice.function) * term
        for name, values in found.items():
            outputs[name] = layout.with_outputs_at(outputs.get(name), slots, values)

    def _of(self, layout: ResponseIndex) -> tuple[Tensor, list[Bounds]]:
        """The slots of this teacher's rows, and the bounds of each row."""
        rows = batch_layout.row_values(layout.data, batch_layout.ROW)
        is_held = torch.tensor([row in self.by_row for row in rows], device=layout.rows.device)
        parts = [Bounds.none(self.topk), *(self.by_row[row] for row in rows if row in self.by_row)]
        return is_held[layout.rows].nonzero()[:, 0], parts


class ByteTeachers:
    def __init__(self, spec: RunSpec, pairs: dict[int, VocabularyPair], device: torch.device | int) -> None:
        self._spec, self._pairs = spec, pairs
        self._projectors = {index: Projector(pair) for index, pair in pairs.items()}
        self.foldings = {index: each.folding.to(device) for index, each in self._projectors.items()}

    def align(self, data: TensorDict, scored: dict[str, dict[int, Tensor]]) -> dict[int, HeldCells]:
        """Puts these teachers' rows into `scored`, which holds the local teachers' fields by row."""
        topk = self._spec.objective.topk
        held = {index: HeldCells(self.foldings[index], topk, its.has_same_tokens) for index, its in self._pairs.items()}
        if not held:
            return held
        names = ("responses", "loss_mask", batch_layout.TEACHER_RESPONSE)
        answers, masks, retokenized = (data[name].unbind() for name in names)
        arrived = {name: dict(enumerate(data[name].unbind())) for name in TEACHER_SCORES.values() if name in data}
        for row, index in enumerate(batch_layout.row_values(data, batch_layout.TEACHER)):
            if index not in held or not (live := masks[row].bool()).any():
                continue
            source = scored if self._spec.teachers[index].placement.in_trainer else arrived
            if TEACHER_SCORES["ids"] not in source:
                continue  # only a pipeline's last stage has a local teacher's scores
            scores = {name: source[its][row] for name, its in TEACHER_SCORES.items()}
            at_its_tokens = SymbolScores(**scores, entropy=source.get(TEACHER_ENTROPY, {}).get(row))
            projection = self._projectors[index].project(
                answers[row][live].tolist(), retokenized[row].tolist(), at_its_tokens
            )
            held[index].by_row[row] = projection.bounds
            held[index].tallies.append(projection.tally)
            for name, values in batch_layout.teacher_fields(projection.floors).items():
                whole = values.new_zeros((len(live), *values.shape[1:]))
                scored.setdefault(name, {})[row] = whole.index_put_((live,), values)
        return held
