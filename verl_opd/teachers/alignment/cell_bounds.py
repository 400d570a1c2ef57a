"""The least and the most that each cell may hold, from the exits of the teacher's leaves."""

import numpy as np

from verl_opd.core.cells import FOLDS_ALL, FOLDS_NOTHING, FOLDS_UNSHARED
from verl_opd.core.log_probs import ABSENT, NO_ID
from verl_opd.teachers.alignment.arrays import ranges, sorted_with_order
from verl_opd.teachers.alignment.leaves import Exits, Leaves
from verl_opd.teachers.alignment.overlaps import Overlaps
from verl_opd.teachers.alignment.splits import ANY_TOKEN
from verl_opd.teachers.alignment.tables import Tables
from verl_opd.teachers.alignment.unseen import Unseen

_RANK_BITS, _LEVEL_BITS = 20, 24  # of a sorting key, for a place in a vocabulary and for a mass


class Cells:
    """Those of all tokens in a row, each token's in sorted order. Masses are shares of the most that may reach it."""

    def __init__(
        self,
        tables: Tables,
        overlaps: Overlaps,
        leaves: Leaves,
        answer_cells: np.ndarray,
        least: np.ndarray,
        most: np.ndarray,
    ) -> None:
        """`answer_cells` [T] are those of the answer's tokens; `least` and `most` [T + 1] are logs of masses."""
        self._tables, self._overlaps, self._answer_cells, self._most = tables, overlaps, answer_cells, most
        count = self._count = overlaps.count
        answers = Exits(most[1:], np.arange(count), answer_cells, np.full(count, FOLDS_UNSHARED, np.int8))
        exits, possible = (
            Exits.joined(answers, leaves.possible, *leaves.sure),
            slice(count, count + len(leaves.possible.cell)),
        )
        ceilings = np.exp(exits.log_mass - most[exits.token])
        # `answers` holds all that may stay with the answer. Other exits to its token only say what folds.
        ceilings[possible] *= leaves.possible.cell != overlaps.symbols[leaves.possible.token]
        floors = ceilings.copy()
        floors[:count], floors[possible] = np.exp(least[1:] - most[:-1]) * ~overlaps.is_odd, 0

        # What may go to any cell. The mass of an odd token belongs to another split of the same text.
        self._loose = self._sums(exits.token, ceilings, exits.cell == ANY_TOKEN) + ceilings[:count] * overlaps.is_odd
        is_tail = exits.cell == NO_ID
        self._tail_floor, self._tail_ceiling = (self._sums(exits.token, each, is_tail) for each in (floors, ceilings))

        named = np.flatnonzero((exits.cell >= 0) & (exits.token < count))
        keys, order = sorted_with_order((exits.token << _RANK_BITS | tables.students_order.ranks[exits.cell])[named])
        is_first, named = np.diff(keys, prepend=-1) > 0, named[order]
        firsts, repeats = named[is_first], np.flatnonzero(~is_first)
        self._keys, self._token, self._cell = keys[is_first], exits.token[firsts], exits.cell[firsts]

        def merged(how: np.ufunc, values: np.ndarray) -> np.ndarray:
            how.at(result := values[firsts], repeats - np.arange(len(repeats)) - 1, values[named[repeats]])
            return result

        self._floors, self._ceilings = merged(np.add, floors), merged(np.add, ceilings)
        self._folds = merged(np.maximum, exits.folds)
        self._is_answer = self._cell == answer_cells[self._token]

    def _sums(self, token: np.ndarray, masses: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        """[T]"""
        counted = np.flatnonzero(is_counted)
        return np.bincount(token[counted], masses[counted], self._count + 1)[:-1].astype(float)

    def allow_for_longer_tokens(self) -> None:
        """A token that would fold to a cell, but is a cell itself, may hold that one's mass."""
        tables, cell, keys = self._tables, self._cell, self._keys
        ends = self._token << _RANK_BITS | tables.students_order.ends[cell]
        short = np.flatnonzero(keys[1:] < ends[:-1])
        short = short[(self._folds[short] != FOLDS_NOTHING) & ~tables.is_space[cell[short]] & ~self._is_answer[short]]
        ends = np.searchsorted(keys, ends[short])
        owners, number = ranges(ends - short - 1)
        short, long = short[owners], short[owners] + 1 + number
        folds = (self._folds[short] == FOLDS_ALL) | (tables.shared_length[cell[long]] <= tables.length[cell[short]])
        short, long = short[folds], long[folds]
        np.add.at(self._ceilings, long, self._ceilings[short])
        self._floors[short] = 0

    def allow_for(self, unseen: Unseen) -> None:
        """The teacher's tail may hold tokens whose split begins with a cell's, or with the answer's."""
        counts = self._tables.first_counts[self._cell]
        chosen = np.flatnonzero(counts)
        token, most = self._token[chosen], self._most
        shares = np.exp(unseen.log_most(token, counts[chosen]) - most[token])
        self._ceilings[chosen] += shares * ~self._is_answer[chosen]
        self._tail_floor -= np.minimum(np.bincount(token, shares, self._count), np.exp(unseen.log_all - most[:-1]))
        self._loose += np.exp(unseen.with_the_answer - most)[:-1]

    def likeliest(self, k: int) -> tuple[np.ndarray, ...]:
        """Ids [T, k], log floors and ceilings [T, k + 1] with the tail last, `folds`, and the answer's own place."""
        token, count, counts = self._token, self._count, np.bincount(self._token, minlength=self._count)
        # The bits of a float of at least 0 sort as its value does.
        levels = ~(self._floors + self._ceilings).astype(np.float32).view(np.uint32) >> (32 - _LEVEL_BITS)
        order = sorted_with_order(token << _LEVEL_BITS | levels)[1]
        place, is_answer = ranges(counts)[1], self._is_answer[order]
        # The answer's own token is kept however unlikely it is, since that is what the student most needs to hear.
        answer_places = np.full(count, k)
        answer_places[token[is_answer]] = place[is_answer].clip(max=k - 1)
        is_kept = is_answer | (place < (k - (answer_places == k - 1))[token])
        kept, dropped, is_used = order[is_kept], order[~is_kept], np.arange(k) < counts[:, None]

        # A cell that finds no room goes to the tail, unless the student's token then folds to another.
        token, floors, ceilings = token[dropped], self._floors[dropped], self._ceilings[dropped]
        may_fold = ~self._tables.is_shared[self._cell[dropped]] | self._overlaps.is_inside[token]
        loose = self._loose + self._sums(token, ceilings, may_fold)
        tail_floor = self._tail_floor.clip(min=0) + self._sums(token, floors, ~may_fold)
        tail_ceiling = self._tail_ceiling + self._sums(token, ceilings, ~may_fold) + loose

        def padded(values: np.ndarray, filler: float) -> np.ndarray:
            result = np.full((count, k), filler, values.dtype)
            result[is_used] = values
            return result

        def with_tail(masses: np.ndarray, tail: np.ndarray) -> np.ndarray:
            logs = padded(np.log(masses).astype(np.float32), ABSENT), np.log(tail).astype(np.float32)
            return np.column_stack(logs).clip(min=ABSENT)

        return (
            padded(self._cell[kept].astype(np.int32), NO_ID),
            with_tail(self._floors[kept], tail_floor),
            with_tail(self._ceilings[kept] + loose[self._token[kept]], tail_ceiling),
            padded(self._folds[kept], FOLDS_NOTHING),
            answer_places,
        )
