"""Sets the student beside one teacher on one answer, by the functions that give training its diagnostics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.bounds import nearest_target
from verl_opd.core.cells import score_cells
from verl_opd.core.comparison import compare, overlap_ratio, topk_outputs
from verl_opd.core.heads.protocol import Head
from verl_opd.core.log_probs import bound_impossible
from verl_opd.core.symbols import SymbolScores, at_tokens, top_symbols
from verl_opd.errors import UserError
from verl_opd.integration.rollout.teacher_answers import Read
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.models.reading import Reader
from verl_opd.runs.scores import FIT_MEANS
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.training.scores import RowScores, joined

Media = Mapping[str, Any]


@dataclass(frozen=True)
class Text:
    """As one model reads it."""

    prompt: list[int]
    response: list[int]
    live: list[int]  # the places in the response that are compared
    media: Media

    @property
    def sampled(self) -> Tensor:
        return torch.tensor(self.response)[self.live]


class Comparer:
    def __init__(
        self, spec: RunSpec, teacher: int, student: Reader, pair: VocabularyPair | None, device: torch.device
    ) -> None:
        self._spec, self._student, self._device = spec, student, device
        self._teachers_vocabulary = spec.vocabulary_of(teacher)
        self._by_bytes = ByteTeacher(teacher, pair, device) if pair else None

    def _heads(self, reader: Reader, text: Text, ids: Tensor) -> Iterator[tuple[Tensor, Head]]:
        return reader.heads(ids, torch.tensor(text.live, device=self._device) + len(text.prompt), text.media)

    @torch.no_grad()
    def teachers_scores(self, teacher: Reader, text: Text) -> SymbolScores:
        vocabulary, sampled = self._teachers_vocabulary, text.sampled.to(self._device)
        heads = self._heads(teacher, text, vocabulary.readable(torch.tensor(text.prompt + text.response)))
        parts = [top_symbols(head, self._spec.objective.topk, sampled[part], vocabulary) for part, head in heads]
        return joined(parts, self._device)

    @torch.no_grad()
    def sums(self, text: Text, read: Read, scores: SymbolScores) -> Tensor:
        """Of each of FIT_MEANS, over the student's live tokens. `scores` are at those of the teacher."""
        if symptom := RowScores(scores).symptom(self._teachers_vocabulary.size):
            raise UserError(f"Its output is {symptom}. Its weights are lost or broken")
        heads = self._heads(self._student, text, torch.tensor(text.prompt + text.response))
        sampled = text.sampled.to(self._device)
        if self._by_bytes:
            converted = self._by_bytes.converted(text.sampled, torch.tensor(read.ids), read.spans, _on_host(scores))
            outputs, teacher = self._on_cells(heads, sampled, converted)
        else:
            teacher = self._on_device(scores)
            outputs = _joined([self._on_ids(head, sampled[at], at_tokens(teacher, at)) for at, head in heads])
        outputs["sampled_reverse_kl"] = outputs["symbol_log_probs"] - bound_impossible(teacher.sampled)
        sums = torch.stack([outputs[name].cpu().double().sum() for name in FIT_MEANS])
        if not sums.isfinite().all():
            raise UserError("The student's output is not finite. Its weights are lost or broken")
        return sums

    def _on_device(self, scores: SymbolScores) -> SymbolScores:
        scores = joined([scores], self._device)
        return replace(scores, ids=scores.ids.long())

    def _on_ids(self, head: Head, sampled: Tensor, teacher: SymbolScores) -> dict[str, Tensor]:
        vocabulary = self._spec.vocabulary
        outputs = compare(head, sampled, teacher, self._spec.sampling, vocabulary)
        # Training saves time by finding the student's top k at only a sample of a long answer's positions.
        top = head.top(teacher.ids.shape[1], teacher.ids[:, :0], vocab_size=vocabulary.scored_size).ids
        return outputs | {"overlap_ratio": overlap_ratio(teacher.ids, vocabulary.symbols(top))}

    def _on_cells(
        self, heads: Iterator[tuple[Tensor, Head]], sampled: Tensor, converted: RowScores
    ) -> tuple[dict[str, Tensor], SymbolScores]:
        assert self._by_bytes and converted.bounds
        floors, bounds = self._on_device(converted.symbols), converted.bounds.to(self._device)
        views = self._spec.sampling, self._by_bytes.folding
        outputs = _joined(
            [score_cells(head, sampled[at], floors.ids[at], bounds.folds[at], *views) for at, head in heads]
        )
        cells, spelt = outputs["student_dist"], outputs["symbol_log_probs"]
        student = replace(floors, log_probs=cells[:, :-1], tail=cells[:, -1], sampled=spelt)
        target = nearest_target(floors, bounds, student, spelt, bounds.is_first)
        return outputs | topk_outputs(student, target, outputs["overlap_ratio"], None), target


def _on_host(scores: SymbolScores) -> SymbolScores:
    return SymbolScores(**{name: values.cpu() for name, values in vars(scores).items() if values is not None})


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
