"""How the student may split a text of which only the beginning is known."""

import random
import re
from array import array
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np

from verl_opd.core.log_probs import NO_ID
from verl_opd.teachers.alignment.pair import Spellings, VocabularyPair

Split = tuple[int, ...]
ANY_TOKEN = -2  # ends a split whose next token cannot be known
WHITE_SPACE, DIGITS = " \t\r\n", "0123456789"

_HALF_A_CHARACTER = re.compile(r"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")
_END_OF_A_NUMBER = re.compile(r"[0-9]{1,6}\Z")
# Tokenizers split white space by what follows it. The likeliest comes first.
_AFTER_WHITE_SPACE = (" a", "a", "1", " 1", "\na", "\n  a", "  a", "    a", "")
_REMEMBERED = 1 << 17


def packed(splits: Iterable[Split]) -> bytes:
    """Each split ends with NO_ID. Joining bytes is far quicker than flattening tuples."""
    return array("i", chain.from_iterable((*split, NO_ID) for split in splits)).tobytes()


def unpacked(packs: list[bytes]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All their tokens in a row; and for each split, the number of its pack and where it starts."""
    pieces = np.frombuffer(b"".join(packs), np.intc)
    starts = np.append(0, np.flatnonzero(pieces == NO_ID) + 1)[:-1]
    ends_of_packs = np.fromiter(map(len, packs), int, len(packs)).cumsum() // pieces.itemsize
    return pieces, np.searchsorted(ends_of_packs, starts, side="right"), starts


class Splitter:
    """White space, a number or half a character may be split in several ways. Other text is taken to end there."""

    def __init__(self, pair: VocabularyPair) -> None:
        self._student, self._teacher = pair.student, pair.teacher
        # All letters with which a longer token of the student's starts.
        self._beginnings = {each[:end] for each in pair.student.symbol for end in range(1, len(each))}
        self._teacher_regroups_digits = _regroups_digits(pair.teacher)
        self._teacher_groups_bytes = any(len(each) > 1 and _HALF_A_CHARACTER.search(each) for each in pair.teacher.of)
        groups_digits = any(re.search("[0-9]{2}", each) for each in pair.student.symbol)
        self.digits_are_open = groups_digits and (self._teacher_regroups_digits or _regroups_digits(pair.student))
        remember = lru_cache(_REMEMBERED)
        self._ours, self._theirs = remember(self.students_split), remember(pair.teacher.split)
        self.packed_splits = remember(lambda before, token: packed(dict.fromkeys(self.splits(before, token))))

    def has_open_end(self, letters: str) -> bool:
        """Whether what follows may change the student's split of them by more than a longer last token."""
        last = letters[-1]
        return last in WHITE_SPACE or (self.digits_are_open and last in DIGITS) or "\x80" <= last <= "\xff"

    def teacher_may_go_on(self, letters: str) -> bool:
        """Whether the teacher's next token may start with letters that a longer token in this place has too."""
        if letters[-1] in DIGITS:
            return self._teacher_regroups_digits
        return self._teacher_groups_bytes and bool(_HALF_A_CHARACTER.search(letters))

    def teacher_starts_with(self, token: str, after: str) -> bool:
        """Whether the teacher's encoder would give `token` if only `after` followed."""
        return self._theirs(token + after)[:1] == (self._teacher.symbol[token],)

    def splits(self, before: str, token: str) -> list[Split]:
        """Of the letters `before` and one of the teacher's tokens, which may be empty. The likeliest comes first."""
        text = before + token
        if text[-1] in WHITE_SPACE:
            afters = [after for after in _AFTER_WHITE_SPACE if not token or self.teacher_starts_with(token, after)]
            found = [split for after in afters if (split := self._up_to_a_word(text, after))]
            return found or [self._ours(text)]
        return [self._ours(text), *self._with_a_longer_last_token(text)]

    def students_split(self, text: str) -> Split:
        """The encoder takes only whole characters, so one that is begun is completed for it."""
        if not (half := _HALF_A_CHARACTER.search(text)):
            return self._student.split(text)
        lead = half[0][0]
        missing = 2 + (lead >= "\xe0") + (lead >= "\xf0") - len(half[0])
        tokens, start = [], 0
        for token in self._student.split(text + ("\x8f" if lead in "\xed\xf4" else "\xbf") * missing):
            if start + len(self._student.of[token]) > len(text):
                break
            tokens.append(token)
            start += len(self._student.of[token])
        return (*tokens, *self._student.split(text[start:]))

    def _up_to_a_word(self, text: str, after: str) -> Split:
        """The split of `text + after`, as far as it does not depend on the choice of word in `after`."""
        tokens, start = [], 0
        for token in self._ours(text + after):
            spelling = self._student.of[token]
            if start + len(spelling) > len(text) and spelling[-1] not in WHITE_SPACE:
                if start < len(text):
                    tokens.append(self._longer_token(text[start:], is_shared=spelling in self._teacher.symbol))
                break
            tokens.append(token)
            start += len(spelling)
        return tuple(tokens)

    def _with_a_longer_last_token(self, text: str) -> list[Split]:
        """In BPE, the tokens before one are the split of the text before it."""
        starts = [*accumulate((len(self._student.of[token]) for token in self._ours(text)[:-1]), initial=0)]
        if half := _HALF_A_CHARACTER.search(text):
            starts += range(max(0, half.start() - 1), len(text))
        elif self.digits_are_open and (number := _END_OF_A_NUMBER.search(text)):
            starts += range(number.start() + 1, len(text))
        else:
            starts.pop()  # a longer token there folds to the last one
        is_shared = self.teacher_may_go_on(text)
        return [
            (*self._ours(text[:start]), self._longer_token(text[start:], is_shared))
            for start in starts
            if text[start:] in self._beginnings
        ]

    def _longer_token(self, letters: str, is_shared: bool) -> int:
        """What stands for a token that starts with `letters`. One that the teacher has too counts towards no other."""
        while letters and letters not in self._student.symbol:
            letters = letters[:-1]
        return ANY_TOKEN if is_shared or not letters else self._student.symbol[letters]


def _regroups_digits(side: Spellings) -> bool:
    """Whether one more digit can move an edge between earlier ones, as in GPT-2's `123` and `12`, `34`."""
    digits, rng = [digit for digit in DIGITS if digit in side.symbol], random.Random(0)
    numbers = ["".join(rng.choices(digits, k=rng.randint(3, 5))) for _ in range(300 * bool(digits))]
    for number in numbers:
        shorter, longer = ([side.of[token] for token in side.split(each)] for each in (number[:-1], number))
        if longer not in ([*shorter, number[-1]], [*shorter[:-1], shorter[-1] + number[-1]]):
            return True
    return False
