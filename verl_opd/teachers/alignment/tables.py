"""What is looked up for many tokens at once. A table by ids ends with one more entry, for NO_ID."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from verl_opd.core.cells import FOLDS_NOTHING, FOLDS_UNSHARED, Folding
from verl_opd.core.log_probs import NO_ID
from verl_opd.teachers.alignment.pair import Spellings, VocabularyPair
from verl_opd.teachers.alignment.splits import WHITE_SPACE, Splitter, packed, unpacked

NO_BYTE = 256


class SortedOrder:
    """In it, all spellings that begin with one token's follow that: from `ranks[token]` to before `ends[token]`."""

    def __init__(self, spellings: Sequence[str]) -> None:
        ordered = sorted(spellings)
        self.ranks, self.ends = (
            np.array([bisect_left(ordered, each + after) for each in spellings], dtype=np.int32)
            for after in ("", "\U0010ffff")
        )

    def one_begins_the_other(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (self.ranks[first] < self.ends[second]) & (self.ranks[second] < self.ends[first])


class Tables:
    """With the same tokens on both sides nothing is split anew, so the teacher's unusual splits stay as they are."""

    def __init__(self, pair: VocabularyPair) -> None:
        self.pair, self.splitter = pair, Splitter(pair)
        self._of_the_student(pair.student, pair.teacher, differ=not pair.has_same_tokens)
        self._of_the_teacher(pair.student, pair.teacher, differ=not pair.has_same_tokens)

    def _of_the_student(self, student: Spellings, teacher: Spellings, differ: bool) -> None:
        def parent(spelling: str) -> int:
            prefixes = (spelling[:end] for end in range(len(spelling) - 1, 0, -1))
            return next((student.symbol[prefix] for prefix in prefixes if prefix in student.symbol), NO_ID)

        self.students_symbols, parents = _symbols(student), np.array([*map(parent, student.of)])
        self.is_space = np.array([*(not spelling.strip(WHITE_SPACE) for spelling in student.of), False])
        # That the teacher has a token for some white space does not show that it would give it.
        self.is_shared = np.array([*(each in teacher.symbol for each in student.of), False]) & ~(self.is_space & differ)
        self.folding = Folding(*map(torch.from_numpy, (self.students_symbols[:-1], parents, self.is_shared[:-1])))
        self.students_order, self.length = SortedOrder(student.of), np.array([*map(len, student.of), 0])
        shared_prefix = np.arange(len(parents))
        while len(climbing := np.flatnonzero((shared_prefix != NO_ID) & ~self.is_shared[shared_prefix])):
            shared_prefix[climbing] = parents[shared_prefix[climbing]]
        self.shared_length = self.length[shared_prefix]  # of its longest prefix that the teacher has
        self.can_grow = np.isin(np.arange(len(parents) + 1), parents) & differ
        # Whether the student's split may differ once the second of two bytes follows the first.
        self.joins = np.zeros((NO_BYTE + 1, NO_BYTE + 1), dtype=bool)
        if differ:
            letters = bytes_of(chr(NO_BYTE).join(student.symbol))
            self.joins[letters[:-1], letters[1:]] = True
            self.joins[0x80:NO_BYTE, 0x80:0xC0] = True
            self.joins[NO_BYTE], self.joins[:, NO_BYTE] = False, False
            self.joins[bytes_of(WHITE_SPACE)] = True

    def _of_the_teacher(self, student: Spellings, teacher: Spellings, differ: bool) -> None:
        spellings, splitter = [*teacher.of, ""], self.splitter
        self.teachers_symbols = _symbols(teacher)
        splits = [
            (splitter.students_split(each) if differ else (student.symbol[each],)) if each else () for each in spellings
        ]
        self.spellings, (self.pieces, _, self.starts) = spellings, unpacked([packed(splits)])
        self.first_pieces = self.pieces[self.starts]
        self.first_folds = np.array([FOLDS_UNSHARED if len(each) == 1 else FOLDS_NOTHING for each in splits], np.int8)
        # How many of the teacher's tokens are split into several that begin with these.
        self.beginnings = Counter(each[:end] for each in splits if len(each) > 1 for end in range(1, len(each) + 1))
        firsts = [each[0] for each in splits if len(each) > 1]
        self.first_counts = np.bincount(np.array(firsts, dtype=int), minlength=len(student.of) + 1)

        self.first_bytes = bytes_of("".join(each[:1] or chr(NO_BYTE) for each in spellings))
        self.has_open_end = np.array([differ and bool(each) and splitter.has_open_end(each) for each in spellings])
        self.may_go_on = np.array([differ and bool(each) and splitter.teacher_may_go_on(each) for each in spellings])
        self.teachers_order = SortedOrder(spellings)


def bytes_of(letters: str) -> np.ndarray:
    return np.frombuffer(letters.encode("utf-32-le"), dtype="<i4").clip(max=NO_BYTE)


def _symbols(spellings: Spellings) -> np.ndarray:
    return np.array([*(spellings.symbol.get(spelling, NO_ID) for spelling in spellings.of), NO_ID])
