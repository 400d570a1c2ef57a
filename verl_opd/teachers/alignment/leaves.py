"""The teacher's other continuations of an answer, and where the student's split of each leaves the answer's own.

A leaf is the text before one of the teacher's tokens, and then another candidate there, or all the rest together.

Its mass is the product of the teacher's probabilities. It has several possible exits if it:

- ends in white space: those of nine continuations, as far as the teacher's encoder would give its token before them;
- ends in half a character, or in digits that a tokenizer regroups: wherever a longer student's token could start;
- may end inside a longer token of the student's: that token too;
- ends while it still agrees with the answer: any cell, until the teacher's encoder rules it out;
- has a probability of 2% to 15% and may join the word before it: any cell of that word's last tokens, since the encoder
  is too slow for so many;
- is the teacher's tail: also each cell that begins the split of an unseen token, up to the k-th probability for each.
"""

import math
import re
from bisect import bisect_right
from dataclasses import dataclass, fields

import numpy as np

from verl_opd.core.cells import FOLDS_ALL, FOLDS_NOTHING, FOLDS_UNSHARED
from verl_opd.core.log_probs import NO_ID
from verl_opd.teachers.alignment.arrays import log_sums, ranges
from verl_opd.teachers.alignment.overlaps import Overlaps
from verl_opd.teachers.alignment.splits import ANY_TOKEN, WHITE_SPACE, unpacked
from verl_opd.teachers.alignment.tables import Tables

# The encoder is too slow for all candidates. An unlikely one is split by itself, as if it joined nothing before it.
_LOG_UNLIKELY = math.log(0.02)
# Words and numbers seldom repeat, so their splits are not remembered. A less likely end of one is left uncertain.
_LOG_LIKELY = math.log(0.15)
_REST_OF_A_RUN = re.compile(r"[0-9]{0,6}[\x80-\xbf]{0,3}")
_EDGES_TRIED = 3


@dataclass(frozen=True)
class Exits:
    """Ways to leave the answer, at the student's `token` and into a `cell` there. NO_ID is the tail."""

    log_mass: np.ndarray
    token: np.ndarray
    cell: np.ndarray
    folds: np.ndarray  # which longer tokens count towards the cell

    def __getitem__(self, chosen: np.ndarray) -> "Exits":
        return Exits(*(getattr(self, each.name)[chosen] for each in fields(self)))

    @staticmethod
    def joined(*parts: "Exits") -> "Exits":
        return Exits(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Exits)))


@dataclass(frozen=True)
class Spans:
    """Of leaves with several exits: the token of the first, the likeliest and the last."""

    log_mass: np.ndarray
    first: np.ndarray
    likeliest: np.ndarray
    last: np.ndarray


@dataclass(frozen=True)
class Leaves:
    sure: list[Exits]  # each is the only one of its leaf
    possible: Exits
    spans: Spans


class LeafFinder:
    """A *step* is the number of one of the teacher's J tokens."""

    def __init__(self, tables: Tables, overlaps: Overlaps) -> None:
        self._tables, self._overlaps = tables, overlaps

    def find(self, ids: np.ndarray, log_probs: np.ndarray, log_answer: np.ndarray, log_reach: np.ndarray) -> Leaves:
        """`ids` and `log_probs` [J, k + 1] end with the rest. `log_answer` is of x_j, `log_reach` of all before it."""
        overlaps, log_mass = self._overlaps, log_probs + log_reach[:, None]
        steps, places, tokens, is_joined, is_alike, is_uncertain = self._beyond_the_table(ids, log_probs, log_answer)
        masses, log_mass[steps, places] = log_mass[steps, places], -np.inf
        unsplit = log_sums(steps[is_uncertain], masses[is_uncertain], len(ids))
        # Within a token of the student's, all the others show only that token's beginning.
        within = np.flatnonzero(~overlaps.is_shared_edge)
        rest, log_mass[within] = np.log(np.exp(log_mass[within] - log_reach[within, None]).sum(axis=1)), -np.inf
        within, rest = within[rest > -np.inf], (rest + log_reach[within])[rest > -np.inf]

        columns = (steps, within), (tokens, NO_ID), (is_joined, False), (is_alike, False), (masses, rest)
        *anew, masses = (np.append(some[~is_uncertain], np.broadcast_to(more, len(rest))) for some, more in columns)
        likeliest, exits = self._split_anew(*anew)
        # Of the uncertain ones, it is known only that they have left by their own step.
        steps = np.flatnonzero(unsplit > -np.inf)
        first, last = overlaps.window[steps], overlaps.students_token[steps]
        exits.append(_anywhere(len(masses) + np.arange(len(steps)), first, last))
        found = _grouped(np.append(masses, unsplit[steps]), np.append(likeliest, last), exits)
        return Leaves([*found.sure, self._from_the_table(ids, log_mass)], found.possible, found.spans)

    def _beyond_the_table(self, ids: np.ndarray, log_probs: np.ndarray, log_answer: np.ndarray) -> list[np.ndarray]:
        """The steps, places, ids and kinds of the candidates whose split depends on the text around them."""
        tables, overlaps = self._tables, self._overlaps
        steps, places = np.nonzero(log_probs[:, :-1] > _LOG_UNLIKELY + log_answer[:, None])
        tokens, values, before = ids[steps, places], log_probs[steps, places], overlaps.byte_before[steps]
        joins = tables.joins[before, tables.first_bytes[tokens]]
        is_joined = joins | ~overlaps.is_shared_edge[steps]
        # One that agrees with the answer for a while weighs against the answer's own token, however unlikely that is.
        is_alike = tables.teachers_order.one_begins_the_other(tokens, overlaps.retokenized[steps])
        is_alike &= ~overlaps.is_one_to_one[overlaps.students_token[steps]] | tables.may_go_on[tokens]
        is_chosen = is_alike | ((values > _LOG_UNLIKELY) & (is_joined | tables.has_open_end[tokens]))
        is_chosen &= tables.first_pieces[tokens] != NO_ID
        differs_at_once = tables.first_bytes[tokens] != tables.first_bytes[overlaps.retokenized[steps]]
        is_uncertain = joins & differs_at_once & (values < _LOG_LIKELY) & (before > ord(" "))
        # All that end the student's token early leave alike, so the stop stands for them and one split is remembered.
        tokens = np.where(is_joined & ~joins & ~is_alike, tables.pair.teacher.tokens.stop_ids[0], tokens)
        return [each[is_chosen] for each in (steps, places, tokens, is_joined, is_alike, is_uncertain)]

    def _from_the_table(self, ids: np.ndarray, log_mass: np.ndarray) -> Exits:
        """Each candidate is split by itself."""
        tables, is_leaf = self._tables, log_mass > -np.inf
        anchors, ids = np.repeat(self._overlaps.students_token, is_leaf.sum(axis=1)), ids[is_leaf]
        exits = Exits(log_mass[is_leaf], anchors, tables.first_pieces[ids], tables.first_folds[ids])
        agrees = np.flatnonzero(exits.cell == self._overlaps.symbols[anchors])
        found = self._exits(tables.pieces, tables.starts[ids[agrees]], anchors[agrees], anchors[agrees])
        exits.token[agrees], exits.cell[agrees], exits.folds[agrees] = found
        return exits

    def _split_anew(
        self, steps: np.ndarray, ids: np.ndarray, is_joined: np.ndarray, is_alike: np.ndarray
    ) -> tuple[np.ndarray, list[tuple[np.ndarray, ...]]]:
        """The token of each leaf's likeliest exit, and lists of exits with the number of their leaf first."""
        tables, overlaps = self._tables, self._overlaps
        at_step = overlaps.students_token[steps]
        anchors, text, spellings = np.where(is_joined, overlaps.window[steps], at_step), overlaps.text, tables.spellings
        starts, places = overlaps.edges[anchors].tolist(), overlaps.teachers_edges[steps].tolist()
        leaves = zip(starts, places, ids.tolist(), strict=True)
        splits_of = tables.splitter.packed_splits
        pieces, leaf, starts = unpacked([splits_of(text[a:b], spellings[token]) for a, b, token in leaves])
        token, cell, folds = self._exits(pieces, starts, anchors[leaf], at_step[leaf])
        likeliest = token[np.diff(leaf, prepend=-1) > 0]

        # A leaf that ends with one of the answer's tokens may go on with any other, or within a longer one.
        has_ended = (cell == NO_ID) & (token > anchors[leaf])
        grows = has_ended & tables.can_grow[overlaps.symbols[token - 1]]
        growing, earlier = leaf[grows], token[grows] - 1
        answer_cells = overlaps.symbols[earlier]
        # And the teacher may spell the answer's next letters after it in another way.
        alike, edges = np.flatnonzero(is_alike), overlaps.edges.tolist()
        last = np.array([self._last_exit(spellings[ids[each]], places[each], edges) for each in alike.tolist()], int)
        stays = last > likeliest[alike]
        return likeliest, [
            (leaf, token, np.where(has_ended, ANY_TOKEN, cell), folds),
            (growing, earlier, answer_cells, self._folds(earlier, answer_cells, at_step[growing])),
            _anywhere(alike[stays], likeliest[alike[stays]], last[stays]),
        ]

    def _last_exit(self, spelling: str, place: int, edges: list[int]) -> int:
        """If a leaf is a beginning of the answer: the last token at which it may still be with it."""
        splitter, text, end = self._tables.splitter, self._overlaps.text, place + len(spelling)
        if not text.startswith(spelling, place) or spelling[-1] in WHITE_SPACE:
            return 0
        if splitter.teacher_may_go_on(spelling) and (run := _REST_OF_A_RUN.match(text, end)) and run[0]:
            return bisect_right(edges, run.end()) - 1
        following = bisect_right(edges, end)
        tried = enumerate(edges[following : following + _EDGES_TRIED], following)
        passed = (token for token, edge in tried if splitter.teacher_starts_with(spelling, text[end:edge]))
        return max(passed, default=following - 1)

    def _exits(
        self, pieces: np.ndarray, starts: np.ndarray, anchors: np.ndarray, at_step: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Follows each split along the answer, from the token `anchors`. Gives the last three fields of Exits."""
        symbols, token, place = self._overlaps.symbols, anchors.copy(), starts.copy()
        going = np.flatnonzero(pieces[place] == symbols[token])
        while len(going):
            token[going] += 1
            place[going] += 1
            going = going[pieces[place[going]] == symbols[token[going]]]
        cell, is_last = pieces[place], pieces.take(place + 1, mode="clip") == NO_ID
        return token, cell, np.where(is_last, self._folds(token, cell, at_step), np.int8(FOLDS_NOTHING))

    def _folds(self, token: np.ndarray, cell: np.ndarray, at_step: np.ndarray) -> np.ndarray:
        """For a leaf's last piece. At an edge of its own, the teacher would have given a longer token that it has."""
        is_inside = self._overlaps.is_inside[token] | (token > at_step)
        return np.where(is_inside & ~self._tables.is_space[cell], np.int8(FOLDS_ALL), np.int8(FOLDS_UNSHARED))


def _anywhere(leaf: np.ndarray, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, ...]:
    """Exits into any cell, at each token from `first` to `last`."""
    owners, later = ranges(last - first + 1)
    return (
        leaf[owners],
        first[owners] + later,
        np.full(len(owners), ANY_TOKEN, np.int32),
        np.zeros(len(owners), np.int8),
    )


def _grouped(log_mass: np.ndarray, likeliest: np.ndarray, lists: list[tuple[np.ndarray, ...]]) -> Leaves:
    """One exit may stand several times in the lists."""
    leaf, token, cell, folds = map(np.concatenate, zip(*lists, strict=True))
    order = np.lexsort((-folds, cell, token, leaf))
    is_new = np.diff(np.stack([leaf, token, cell])[:, order], prepend=-1).any(axis=0)
    leaf, token, cell, folds = (each[order[is_new]] for each in (leaf, token, cell, folds))
    counts, exits = np.bincount(leaf, minlength=len(log_mass)), Exits(log_mass[leaf], token, cell, folds)
    ends = counts.cumsum()
    is_sure = (counts == 1) & (cell[ends - 1] != ANY_TOKEN)
    spans = (each[~is_sure] for each in (log_mass, token[ends - counts], likeliest, token[ends - 1]))
    return Leaves([exits[is_sure[leaf]]], exits[~is_sure[leaf]], Spans(*spans))
