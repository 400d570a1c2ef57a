"""Where the student's and the teacher's splits of one answer meet. Places count the answer's letters."""

import numpy as np

from verl_opd.teachers.alignment.splits import DIGITS
from verl_opd.teachers.alignment.tables import NO_BYTE, Tables, bytes_of

_PAST_THE_END = -3  # no split has it
_UNFINISHED = 3  # the most tokens that a character has before its last


class Overlaps:
    """Arrays are by the student's T tokens, or by the teacher's J."""

    def __init__(self, tables: Tables, answer: list[int], retokenized: list[int]) -> None:
        pair = tables.pair
        ours, theirs = [pair.student.of[token] for token in answer], [pair.teacher.of[token] for token in retokenized]
        self.text = "".join(ours)
        if self.text != "".join(theirs) or not all(ours):
            raise RuntimeError("A teacher has scored another text than the student's. The nodes' tokenizers differ.")
        self.count, self.retokenized = len(answer), np.array(retokenized)
        self.symbols = np.append(tables.students_symbols[answer], _PAST_THE_END).astype(np.int32)  # [T + 1]
        self.is_odd = np.zeros(len(answer), bool) if pair.has_same_tokens else np.array(pair.odd_tokens(answer))
        if pair.student.is_text(answer[-1]):  # it was cut off, perhaps within a character or a run of spaces
            self.is_odd[-_UNFINISHED:] = False
        self.edges, self.teachers_edges = (np.cumsum([0, *map(len, side)]) for side in (ours, theirs))

        # [T]: the teacher's token in which each starts. [J]: the reverse.
        self.teachers_token = np.searchsorted(self.teachers_edges, self.edges[:-1], side="right") - 1
        self.students_token = np.searchsorted(self.edges, self.teachers_edges[:-1], side="right") - 1
        self.is_inside = np.append(self.teachers_edges[self.teachers_token] < self.edges[:-1], False)  # [T + 1]
        self.is_one_to_one = ~self.is_inside[:-1] & (self.teachers_edges[self.teachers_token + 1] == self.edges[1:])
        self.is_shared_edge = self.edges[self.students_token] == self.teachers_edges[:-1]  # [J]

        # The encoder has no say on what follows an odd token, since it would not have given that.
        letters = bytes_of(self.text)
        first, before = letters[self.edges[:-1]], letters[self.edges[:-1] - 1]
        before[np.append(True, self.is_odd[:-1])] = NO_BYTE
        within = letters[self.teachers_edges[:-1] - 1]
        self.byte_before = np.where(self.is_shared_edge, before[self.students_token], within)  # [J]
        self.window = self._windows(tables, before, first)  # [J]

    def _windows(self, tables: Tables, before: np.ndarray, first: np.ndarray) -> np.ndarray:
        """The first token that is split anew with a continuation: one of the last two, or their character's first."""
        is_settled = np.isin(first, bytes_of("" if tables.splitter.digits_are_open else DIGITS))
        previous = (self.students_token - self.is_shared_edge).clip(min=0)
        previous -= (tables.joins[before, first] & ~is_settled)[previous]
        is_in_character = (first >> 6 == 0b10) & (before >> 7 == 1)
        character_starts = np.maximum.accumulate(np.where(is_in_character, 0, np.arange(self.count)))
        return np.maximum(character_starts[previous], previous - _UNFINISHED)
