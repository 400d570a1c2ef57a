"""Teachers with another tokenizer: their scores become bounds at the student's tokens, and then a target."""

from dataclasses import replace

import torch
from torch import Tensor

from verl_opd.core.bounds import Bounds, nearest_target
from verl_opd.core.cells import score_cells
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, TruncatedForwardKL, topk_outputs
from verl_opd.core.heads.protocol import Head
from verl_opd.core.sampled_tail import SAMPLED_TAIL, reverse_kl_share, tail_term
from verl_opd.core.symbols import SymbolScores
from verl_opd.integration.batch.batch_layout import OLD_SYMBOL_LOG_PROBS, all_in_seat, in_seat
from verl_opd.integration.worker.batch_scores import BatchScores
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projector
from verl_opd.teachers.alignment.spans import Span
from verl_opd.training.scores import RowScores, compact


class ByteTeacher:
    def __init__(self, teacher: int, pair: VocabularyPair, device: torch.device | int) -> None:
        self._teacher, self._has_same_tokens, self._projector = teacher, pair.has_same_tokens, Projector(pair)
        self.folding = self._projector.folding.to(device)

    def converted(self, answer: Tensor, read: Tensor, spans: list[Span], scores: SymbolScores) -> RowScores:
        """From `scores` at the `spans` of the tokens that it has `read`, to the `answer`'s live ones."""
        projection = self._projector.project_spans(answer.tolist(), read.tolist(), spans, scores)
        return RowScores(compact(projection.floors), bounds=projection.bounds, tally=projection.tally)

    def score_student(
        self, head: Head, scores: BatchScores, slots: Tensor, sampling: SamplingSpec
    ) -> dict[str, Tensor]:
        """At live tokens of this teacher's rows."""
        all_slots, parts = scores.bounds(self._teacher)
        folds = torch.cat([part.folds for part in parts]).to(slots.device)[torch.searchsorted(all_slots, slots)]
        sampled, cells = scores.index.at_live("responses")[slots], scores.symbols.ids[slots].long()
        return score_cells(head, sampled, cells, folds, sampling, self.folding)

    def compare(
        self, scores: BatchScores, outputs: dict[str, Tensor], choice: DivergenceChoice | TruncatedForwardKL | None
    ) -> None:
        """Gives `scores` this teacher's target, and adds to the model's `outputs` what `comparison.compare` gives."""
        index, (slots, parts) = scores.index, scores.bounds(self._teacher)
        floors, bounds = scores.at(slots), Bounds.joined(parts).to(slots.device)
        names = ("student_dist", "symbol_log_probs", "overlap_ratio")
        cells, sampled, overlap = (index.live_outputs(outputs[in_seat(name, scores.seat)])[slots] for name in names)
        student, earlier = replace(floors, log_probs=cells[:, :-1], tail=cells[:, -1], sampled=sampled), sampled
        if (old := in_seat(OLD_SYMBOL_LOG_PROBS, scores.seat)) in index.data:
            earlier = index.live_outputs(index.data[old])[slots]
        teacher = nearest_target(floors, bounds, student, earlier, bounds.is_first)
        scores.set_target(slots, teacher)

        found = topk_outputs(student, teacher, overlap, choice)
        if isinstance(choice, DivergenceChoice) and choice.tail == SAMPLED_TAIL and self._has_same_tokens:
            # The guards allow it only at temperature 1, where a symbol's tokens keep their shares of it.
            symbols = self.folding.symbols[index.at_live("responses")[slots]]
            term = tail_term(student, teacher, symbols, sampled - sampled.detach())
            found["tail_term"] = reverse_kl_share(choice.function) * term
        for name, values in all_in_seat(found, scores.seat).items():
            outputs[name] = index.with_outputs_at(outputs.get(name), slots, values)
