"""Models that are tables over a few texts, and the product's comparison of two of them on every answer at once."""

from collections import Counter, defaultdict
from dataclasses import fields, replace

import torch

from verl_opd.core.bounds import Bounds, nearest_target
from verl_opd.core.cells import score_cells
from verl_opd.core.comparison import SamplingSpec
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, top_symbols
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projector


class Writer:
    """Writes each text with its chance, split as its encoder does, and then stops. All else has next to no chance."""

    def __init__(self, tokens, chances):
        self.tokens, self._next = tokens, defaultdict(Counter)
        self.answers = [(*tokens.encode(text.encode()), tokens.stop_ids[0]) for text in chances]
        for answer, chance in zip(self.answers, chances.values(), strict=True):
            for t, token in enumerate(answer):
                self._next[answer[:t]][token] += chance

    def logits(self, answer):
        masses = torch.full((len(answer), self.tokens.vocab_size), 1e-7 / self.tokens.vocab_size)
        for t in range(len(answer)):
            known = self._next[tuple(answer[:t])]
            masses[t, list(known)] += torch.tensor(list(known.values())) / known.total()
        return masses.log()


class Answers:
    """Their tokens in a row, with the teacher's bounds at each."""

    def __init__(self, answers, student, teacher, k, projector=None):
        """`student` is its TokenBytes, and `teacher` has `tokens` and `logits`."""
        pair, its = VocabularyPair(student, teacher.tokens), teacher.tokens
        projector, found = projector or Projector(pair), []
        vocabulary = SharedVocabulary(its.vocab_size, tuple(its.stop_ids), merge_stops=True)
        for answer in map(list, answers):
            retokenized = pair.retokenize(answer)
            scores = top_symbols(LogitsHead(teacher.logits(retokenized)), k, torch.tensor(retokenized), vocabulary)
            found.append(projector.project(answer, retokenized, scores))
        parts = ([getattr(each.floors, field.name) for each in found] for field in fields(SymbolScores)[:-1])
        floors = SymbolScores(*map(torch.cat, parts))
        self.floors, self.bounds = replace(floors, ids=floors.ids.long()), Bounds.joined([its.bounds for its in found])
        self.tokens = torch.tensor([token for answer in answers for token in answer])
        self.owners = torch.tensor([number for number, answer in enumerate(answers) for _ in answer])
        self._starts = torch.tensor([t == 0 for answer in answers for t in range(len(answer))])
        self._folding, self._sampling = projector.folding, SamplingSpec(1.0, student.vocab_size)

    def compared(self, logits):
        """The student's and the teacher's scores on the cells."""
        head, floors = LogitsHead(logits), self.floors
        outputs = score_cells(head, self.tokens, floors.ids, self.bounds.folds, self._sampling, self._folding)
        cells, sampled = outputs["student_dist"], outputs["symbol_log_probs"]
        student = replace(floors, log_probs=cells[:, :-1], tail=cells[:, -1], sampled=sampled)
        return student, nearest_target(floors, self.bounds, student, sampled, self._starts)
