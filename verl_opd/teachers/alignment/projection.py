"""A teacher's scores at its own tokens, turned into bounds on cells at the student's.

docs/internals/comparing-by-bytes.md has why.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from verl_opd.core.bounds import Bounds
from verl_opd.core.cells import FOLDS_NOTHING
from verl_opd.core.log_probs import ABSENT, NO_ID, bound_impossible
from verl_opd.core.symbols import SymbolScores, at_tokens
from verl_opd.teachers.alignment.arrays import log_sums
from verl_opd.teachers.alignment.cell_bounds import Cells
from verl_opd.teachers.alignment.leaves import LeafFinder, Leaves
from verl_opd.teachers.alignment.overlaps import Overlaps
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.spans import Calls, Span
from verl_opd.teachers.alignment.tables import Tables
from verl_opd.teachers.alignment.unseen import Unseen

# Far below any real log-prob, and still above both what underflows and what counts as impossible.
_LEAST_LOG_PROB = -700.0


class Tally(NamedTuple):
    """Sums over the tokens of one answer, for the metrics."""

    one_to_one: int
    inside: int
    untaught: int
    named_mass: float
    uncertain_mass: float


@dataclass(frozen=True)
class Projection:
    """At the T tokens of one answer that have a spelling."""

    floors: SymbolScores  # as `bounds.nearest_target` takes them
    bounds: Bounds
    tally: Tally


class Projector:
    def __init__(self, pair: VocabularyPair) -> None:
        self._tables = Tables(pair)
        self.folding = self._tables.folding

    def project_spans(self, answer: list[int], read: list[int], spans: list[Span], scores: SymbolScores) -> Projection:
        """Each by itself. `answer` and `scores` are at the student's and the teacher's tokens of all spans in a row."""
        parts, ours, theirs = [], 0, 0
        for span in spans:
            steps = torch.arange(theirs, theirs := theirs + span.end - span.start)
            tokens = answer[ours : (ours := ours + span.live_tokens)]
            if span.is_taught:
                parts.append(
                    self.project(
                        tokens, *self._as_compared(read[span.start : span.end], at_tokens(scores, steps), span)
                    )
                )
            else:
                parts.append(_without_a_say(len(tokens), scores))
        floors = {name: [getattr(part.floors, name) for part in parts] for name in vars(parts[0].floors)}
        return Projection(
            SymbolScores(**{name: torch.cat(each) for name, each in floors.items() if each[0] is not None}),
            Bounds.joined([part.bounds for part in parts]),
            Tally(*map(sum, zip(*(part.tally for part in parts), strict=True))),
        )

    def _as_compared(self, tokens: list[int], scores: SymbolScores, span: Span) -> tuple[list[int], SymbolScores]:
        """The teacher has read its template's own stop token, and its own opening of a tool call."""
        pair = self._tables.pair
        stops = pair.teacher.tokens.stop_ids
        ids = torch.tensor([stops[0] if token in stops else token for token in tokens])
        if span.calls:
            steps = slice(1 if span.calls == Calls.AT_THE_START else None)
            scores = replace(scores, ids=scores.ids.clone())
            for each in (ids[steps], scores.ids[steps]):
                each.masked_fill_(each == pair.openers[1].token, pair.call_token)
        return ids.tolist(), scores

    @np.errstate(divide="ignore", invalid="ignore")  # no mass is −inf, and a broken teacher's NaN is reported later
    def project(self, answer: list[int], retokenized: list[int], scores: SymbolScores) -> Projection:
        """`answer` is the student's tokens that have a spelling, and `scores` are at the teacher's, `retokenized`."""
        tables, overlaps = self._tables, Overlaps(self._tables, answer, retokenized)
        ids, log_probs, log_answer, is_in_top = self._candidates(scores, overlaps.retokenized)
        log_reach = np.append(0, log_answer.cumsum())
        leaves = LeafFinder(tables, overlaps).find(ids, log_probs, log_answer, log_reach[:-1])

        last_places = (scores.ids != NO_ID).sum(dim=1, keepdim=True).clamp(min=1) - 1
        last_of_top = scores.log_probs.gather(1, last_places)[:, 0].numpy()
        unseen = Unseen(tables, overlaps, last_of_top + log_reach[:-1], log_probs[:, -1] + log_reach[:-1])
        least, likeliest, most = self._masses_of_prefixes(overlaps, leaves, log_reach[-1])
        most = np.logaddexp(most, unseen.with_the_answer)

        # With the same tokens, the cells are the teacher's top k whatever was drawn, as the sampled tail needs.
        is_in_tail = tables.pair.has_same_tokens & ~is_in_top[overlaps.teachers_token]
        cells = Cells(tables, overlaps, leaves, np.where(is_in_tail, NO_ID, overlaps.symbols[:-1]), least, most)
        cells.allow_for_longer_tokens()
        cells.allow_for(unseen)
        top_ids, floors, ceilings, folds, answer_places = map(torch.from_numpy, cells.likeliest(scores.ids.shape[1]))

        sampled, least_share, likeliest_share = (
            torch.from_numpy((after - before).clip(min=_LEAST_LOG_PROB)).float()
            for after, before in ((most[1:], most[:-1]), (least[1:], most[1:]), (likeliest[1:], most[1:]))
        )
        steps, is_odd = torch.from_numpy(overlaps.teachers_token), torch.from_numpy(overlaps.is_odd)
        stop, peak, entropy = scores.stop[steps], scores.peak[steps], scores.entropy
        entropy = None if entropy is None else entropy[steps]
        sure = (floors - torch.nn.functional.pad(likeliest_share, (1, -1))[:, None]).clamp(min=-80).exp()
        named_mass, uncertain_mass = float(sure[:, :-1].sum()), float((1 - sure.sum(dim=1)).clamp(min=0).sum())
        return Projection(
            SymbolScores(top_ids, floors[:, :-1], floors[:, -1], sampled, stop, peak, entropy),
            Bounds(
                ceilings, folds, answer_places, least_share, likeliest_share, is_odd, torch.arange(len(answer)) == 0
            ),
            Tally(int(overlaps.is_one_to_one.sum()), int(overlaps.is_inside.sum()), 0, named_mass, uncertain_mass),
        )

    def _candidates(self, scores: SymbolScores, retokenized: np.ndarray) -> tuple[np.ndarray, ...]:
        """Ids and log-probs [J, k + 1] of the others, with the rest last; x_j's own; and if it is in the top k."""
        top_ids, symbols = scores.ids.numpy(), self._tables.teachers_symbols
        ids = np.column_stack([top_ids, np.full(len(retokenized), NO_ID)])
        log_probs, sampled = (
            bound_impossible(each).clamp(min=_LEAST_LOG_PROB).double().numpy()
            for each in (scores.with_tail(), scores.sampled)
        )
        steps, places = np.nonzero(symbols[ids[:, :-1]] == symbols[retokenized, None])
        is_twin, log_answer = top_ids[steps, places] != retokenized[steps], sampled.copy()
        np.logaddexp.at(log_answer, steps[is_twin], log_probs[steps, places][is_twin])
        outside = np.exp(sampled)
        outside[steps[~is_twin]] = 0
        log_probs[ids == NO_ID], log_probs[steps, places] = -np.inf, -np.inf
        log_probs[:, -1] = np.log((scores.tail.double().exp().numpy() - outside).clip(min=0))
        return ids, log_probs, log_answer, np.bincount(steps, minlength=len(retokenized)) > 0

    def _masses_of_prefixes(self, overlaps: Overlaps, leaves: Leaves, log_whole: float) -> list[np.ndarray]:
        """[T + 1] each: the log of the least, the likeliest and the most mass that is with the answer at each token."""
        size, spans = overlaps.count + 1, leaves.spans
        sure, masses = np.logaddexp.reduce([log_sums(each.token, each.log_mass, size) for each in leaves.sure]), []
        # An answer that was cut off may go on within its last token.
        ends = (-1 - int(self._tables.can_grow[overlaps.symbols[-2]]), -1, -1)
        for tokens, end in zip((spans.first, spans.likeliest, spans.last), ends, strict=True):
            leaving = np.logaddexp(sure, log_sums(tokens, spans.log_mass, size))
            leaving[end] = np.logaddexp(leaving[end], log_whole)
            masses.append(np.logaddexp.accumulate(leaving[::-1])[::-1])
        return masses


def _without_a_say(count: int, like: SymbolScores) -> Projection:
    """No cells, and any mass for the answer's tokens. So the nearest target is the student's own distribution."""
    k, zeros, is_each = like.ids.shape[1], torch.zeros(count), torch.ones(count, dtype=torch.bool)
    ids, masses = torch.full((count, k), NO_ID, dtype=torch.int32), torch.full((count, k + 1), ABSENT)
    masses[:, -1] = 0
    floors = SymbolScores(
        ids, masses[:, :-1], zeros, zeros, zeros + ABSENT, zeros, None if like.entropy is None else zeros
    )
    folds, answer_cells = torch.full((count, k), FOLDS_NOTHING, dtype=torch.int8), torch.full((count,), k)
    bounds = Bounds(masses, folds, answer_cells, zeros + _LEAST_LOG_PROB, zeros, ~is_each, is_each)
    return Projection(floors, bounds, Tally(0, 0, count, 0.0, 0.0))
