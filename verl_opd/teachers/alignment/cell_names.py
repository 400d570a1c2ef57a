"""Finds the student's token that names each continuation of an answer. It works on many at once, by tables."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
import torch

from verl_opd.core.cells import Folding
from verl_opd.core.log_probs import NO_ID
from verl_opd.teachers.alignment.pair import Spellings, VocabularyPair
from verl_opd.teachers.alignment.prefix_tree import PrefixTree, letters_of


@dataclass(frozen=True)
class Steps:
    """A row for each of the teacher's tokens that each of the student's overlaps. Places count the answer's letters."""

    text: str
    letters: np.ndarray
    number: np.ndarray  # among those of its student's token
    count: np.ndarray  # how many that token has
    students_start: np.ndarray
    teachers_start: np.ndarray
    is_inside: np.ndarray  # whether the student's token starts inside one of the teacher's


def ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 1] -> [0, 0, 1] and [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class CellNames:
    """A table by ids ends with one more entry, for NO_ID, which spells nothing."""

    def __init__(self, pair: VocabularyPair) -> None:
        student, teacher = pair.student, pair.teacher
        self._tree = tree = PrefixTree(student.symbol)
        letters, edges = letters_of(student.of)
        self._parents = tree.longest[tree.find(letters, edges[:-1], edges[1:] - 1)]
        is_shared = np.array([spelling in teacher.symbol for spelling in student.of])
        self.folding = Folding(*map(torch.from_numpy, (_symbols(student)[:-1], self._parents, is_shared)))
        self._needs_a_path = np.append(~is_shared, False)
        self._shared_prefix = np.append(np.arange(len(is_shared)), NO_ID)
        while len(climbing := np.flatnonzero(self._needs_a_path[self._shared_prefix])):
            self._shared_prefix[climbing] = self._parents[self._shared_prefix[climbing]]
        # Each of the other tokens, with each of its beginnings that one token of the teacher's completes.
        splits = [
            (token, length)
            for spelling, token in student.symbol.items()
            if not is_shared[token]
            for length in range(1, len(spelling))
            if spelling[length:] in teacher.symbol
        ]
        tokens, lengths = np.array(splits, dtype=np.int64).reshape(-1, 2).T
        paths = tree.find(letters, edges[tokens], edges[tokens] + lengths)
        self._completions = np.sort(np.append(paths << 32 | tokens, -1))

        spellings = [*teacher.of, ""]
        self.teachers_symbols = _symbols(teacher)
        self._letters, edges = letters_of(spellings)
        self._starts, self._ends = edges[:-1], edges[1:]
        self._longest = tree.longest[tree.find(self._letters, self._starts, self._ends)]
        order = sorted(range(len(spellings)), key=spellings.__getitem__)
        self._sorted, self._ranks = [spellings[token] for token in order], np.argsort(order)

    def go_on(self, steps: Steps, ids: np.ndarray) -> np.ndarray:
        """Which of the teacher's `ids` [rows, n] go on from the letters that the student has already written of one."""
        rows, fits = np.flatnonzero(steps.teachers_start < steps.students_start), np.ones(ids.shape, dtype=bool)
        spans = zip(steps.teachers_start[rows].tolist(), steps.students_start[rows].tolist(), strict=True)
        begun = [steps.text[start:end] for start, end in spans]
        # In sorted order, the longer spellings with one beginning lie side by side.
        low, high = (
            np.array([bisect_left(self._sorted, each + letter) for each in begun], dtype=np.int64)[:, None]
            for letter in ("\0", "\U0010ffff")
        )
        ranks = self._ranks[ids[rows]]
        fits[rows] = (low <= ranks) & (ranks < high)
        return fits

    def of(self, steps: Steps, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """The cell of the answer up to each step followed by each of `ids`, or NO_ID. Only the `wanted` are right."""
        paths = self._tree.find(steps.letters, steps.students_start, steps.teachers_start)
        skipped = (steps.students_start - steps.teachers_start).clip(min=0)
        longest = self._longest[ids]
        rows, columns = np.nonzero(wanted & (steps.students_start != steps.teachers_start)[:, None])
        chosen = ids[rows, columns]
        nodes = self._tree.walk(paths[rows], self._letters, self._starts[chosen] + skipped[rows], self._ends[chosen])
        longest[rows, columns] = self._tree.longest[nodes]

        # From a shared edge, a cell must end where one of the teacher's tokens can.
        cells = np.where(steps.is_inside[:, None], longest, self._shared_prefix[longest])
        rows, columns = np.nonzero(wanted & (cells != longest) & (steps.count > 1)[:, None])
        names = longest[rows, columns]
        while len(rows):
            owners, number = ranges(steps.count[rows] - 1)
            keys = paths[(rows - steps.number[rows] + 1)[owners] + number] << 32 | names[owners]
            is_listed = self._completions[np.searchsorted(self._completions, keys, side="right") - 1] == keys
            is_found = np.bincount(owners[is_listed], minlength=len(rows)) > 0
            cells[rows[is_found], columns[is_found]] = names[is_found]
            names = self._parents[names]
            is_left = ~is_found & self._needs_a_path[names]
            rows, columns, names = rows[is_left], columns[is_left], names[is_left]
        return cells


def _symbols(spellings: Spellings) -> np.ndarray:
    return np.array([*(spellings.symbol.get(spelling, NO_ID) for spelling in spellings.of), NO_ID])
