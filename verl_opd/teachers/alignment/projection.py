"""A teacher's scores at its own tokens, turned into cells at the student's. docs/tokenizers.md defines them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from verl_opd.core.cells import MoreCells
from verl_opd.core.log_probs import ABSENT, NO_ID, bound_impossible
from verl_opd.core.symbols import SymbolScores
from verl_opd.teachers.alignment.cell_names import CellNames, Steps, ranges
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.prefix_tree import letters_of

_BLOCK = 512  # student tokens at a time, so that a long answer takes no more working memory than a short one
# Far below any real log-prob, and still above both what underflows and what counts as impossible.
_LEAST_LOG_PROB = -700.0


@dataclass(frozen=True)
class Projection:
    """At the T tokens of one answer that have a spelling."""

    scores: SymbolScores  # of the k likeliest cells. `sampled` is the token's equal share of its chunk's log-prob
    more: MoreCells
    starts_chunk: Tensor  # [T]
    is_one_to_one: Tensor  # [T]


class _Overlaps:
    """Where two splits of one text meet. For each student's token, `first` and `last` are the teacher's."""

    def __init__(self, ours: list[str], theirs: list[str]) -> None:
        self._text = "".join(ours)
        if self._text != "".join(theirs) or not all(ours):
            raise RuntimeError("A teacher has scored another text than the student's. The nodes' tokenizers differ.")
        self._letters, edges = letters_of(ours)
        self._starts, self._teachers_edges = edges[:-1], np.cumsum([0, *map(len, theirs)])
        self.first = np.searchsorted(self._teachers_edges, edges[:-1], side="right") - 1
        self.last = np.searchsorted(self._teachers_edges, edges[1:]) - 1
        self.is_inside = self._teachers_edges[self.first] < edges[:-1]
        self.is_one_to_one = ~self.is_inside & (self._teachers_edges[self.first + 1] == edges[1:])

    def steps(self, block: np.ndarray) -> tuple[np.ndarray, Steps]:
        """Of the student's tokens `block`; and for each step, its token's place in that block."""
        counts = self.last[block] - self.first[block] + 1
        owners, number = ranges(counts)
        token = block[owners]
        starts = self._starts[token], self._teachers_edges[self.first[token] + number]
        return owners, Steps(self._text, self._letters, number, counts[owners], *starts, self.is_inside[token])


class Projector:
    def __init__(self, pair: VocabularyPair) -> None:
        self._pair, self._names = pair, CellNames(pair)
        self.folding = self._names.folding

    def project(self, answer: list[int], retold: list[int], scores: SymbolScores) -> Projection:
        """`answer` is the student's tokens that have a spelling, and `scores` are at the teacher's, `retold`."""
        student, teacher = self._pair.student, self._pair.teacher
        overlaps = _Overlaps([student.of[token] for token in answer], [teacher.of[token] for token in retold])
        tokens, own_log_probs, parts = np.array(retold), np.empty(len(retold)), []
        for start in range(0, len(answer), _BLOCK):
            block = np.arange(start, min(start + _BLOCK, len(answer)))
            span = slice(overlaps.first[block[0]], overlaps.last[block[-1]] + 1)
            candidates, masses, own_log_probs[span] = self._candidates(scores, tokens, span)
            parts.append(self._cells(overlaps, block, candidates, masses, own_log_probs[span]))
        ids, log_probs, tail, *more = (torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True))

        starts_chunk, first = ~overlaps.is_inside, torch.from_numpy(overlaps.first)
        chunk = starts_chunk.cumsum() - 1
        shares = np.add.reduceat(own_log_probs, overlaps.first[starts_chunk]) / np.bincount(chunk)
        sampled = torch.from_numpy(shares.clip(min=_LEAST_LOG_PROB)[chunk]).float()
        entropy = None if scores.entropy is None else scores.entropy[first]
        return Projection(
            SymbolScores(ids, log_probs, tail, sampled, scores.stop[first], scores.peak[first], entropy),
            MoreCells(*[*more, torch.from_numpy(overlaps.is_inside)]),
            torch.from_numpy(starts_chunk),
            torch.from_numpy(overlaps.is_one_to_one),
        )

    def _candidates(self, scores: SymbolScores, tokens: np.ndarray, span: slice) -> tuple[np.ndarray, ...]:
        """Ids and masses [n, k + 2], and the log-prob [n] of the answer's own symbol.

        The top k come first. The answer's token follows, with no mass if it is among them, and then all else.
        """
        top_ids, own, symbols = scores.ids[span].numpy(), tokens[span, None], self._names.teachers_symbols
        top, sampled = (
            bound_impossible(each[span]).double().clamp(min=_LEAST_LOG_PROB).exp().numpy()
            for each in (scores.log_probs, scores.sampled)
        )
        outside = np.where((top_ids == own).any(axis=1), 0, sampled)
        rest = (scores.tail[span].double().exp().numpy() - outside).clip(min=0)
        twins = top.sum(axis=1, where=(symbols[top_ids] == symbols[own]) & (top_ids != own))
        ids = np.column_stack([top_ids, own, np.full_like(own, NO_ID)])
        return ids, np.column_stack([top, outside, rest]), np.log(sampled + twins)

    def _cells(
        self, overlaps: _Overlaps, block: np.ndarray, ids: np.ndarray, masses: np.ndarray, own_log_probs: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        (token, steps), symbols = overlaps.steps(block), self._names.teachers_symbols
        place = overlaps.first[block][token] - overlaps.first[block[0]] + steps.number
        before = np.append(0, own_log_probs.cumsum())
        ids, masses = ids[place], masses[place] * np.exp(before[place] - before[place - steps.number])[:, None]
        # The answer's own token would make the cells depend on the draw.
        ids[overlaps.is_one_to_one[block][token], -2] = NO_ID
        # Where the student's token goes on, that mass is spread over the next step.
        early = np.flatnonzero(steps.number < steps.count - 1)
        masses[early] *= symbols[ids[early]] != symbols[ids[early, -2:-1]]
        masses *= self._names.go_on(steps, ids)
        return _ranked(token, self._names.of(steps, ids, masses > 0), masses, len(block))


def _ranked(token: np.ndarray, cells: np.ndarray, masses: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Sums each token's masses by cell. Gives the k likeliest cells and their tail, then the fields of MoreCells."""
    k = cells.shape[1] - 2
    totals = np.bincount(token, masses.sum(axis=1), count)
    tail = np.bincount(token, (masses * (cells == NO_ID)).sum(axis=1), count)
    is_named = (cells != NO_ID) & (masses > 0)
    keys, key_of = np.unique((token[:, None] << 32 | cells)[is_named], return_inverse=True)
    owner, sums = keys >> 32, np.bincount(key_of, masses[is_named])
    log_probs = np.log(sums / totals[owner])
    order = np.argsort(owner * -ABSENT - log_probs)  # by token, and then the likeliest first
    cell, sums, log_probs = keys.astype(np.int32)[order], sums[order], log_probs.astype(np.float32)[order]

    counts = np.bincount(owner, minlength=count)
    is_top, is_more = np.arange(k) < counts[:, None], ranges(counts)[1] >= k
    top_ids, top = np.full((count, k), NO_ID, np.int32), np.full((count, k), ABSENT, np.float32)
    top_ids[is_top], top[is_top] = cell[~is_more], log_probs[~is_more]
    with np.errstate(divide="ignore"):
        tails = np.log([tail + np.bincount(owner[is_more], sums[is_more], count), tail] / totals)
    top_tail, last_tail = tails.clip(min=ABSENT).astype(np.float32)
    return top_ids, top, top_tail, (counts - k).clip(min=0), cell[is_more], log_probs[is_more], last_tail
