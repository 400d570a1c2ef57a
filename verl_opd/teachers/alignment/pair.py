"""A student's and a teacher's vocabularies in one alphabet, and an answer in the teacher's tokens.

A spelling has a letter for each byte. Stopping, and each control token that both models have, is one letter more, so
that nothing further on needs a special case for them.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress, groupby, pairwise

from verl_opd.teachers.alignment.calls import Opener
from verl_opd.teachers.alignment.token_bytes import TokenBytes, Unspellable

_STOP = 256  # the first letter that is no byte
_SAMPLED_PIECES = 4096
_CONTROL = re.compile("([^\0-\xff])")


class Spellings:
    """`of[id]` is empty for padding and for a control token that the other model lacks. `symbol` is the reverse."""

    def __init__(self, tokens: TokenBytes, letters: dict[str, str]) -> None:
        self.tokens = tokens
        spelt = {token: piece.decode("latin-1") for token, piece in tokens.text.items()}
        spelt |= {token: letters[name] for token, name in tokens.controls.items() if name in letters}
        spelt |= dict.fromkeys(reversed(tokens.stop_ids), chr(_STOP))
        self.of = [spelt.get(token, "") for token in range(tokens.vocab_size)]
        self.symbol = {spelling: token for token, spelling in spelt.items()}
        self.is_text = tokens.text.__contains__

    def spell(self, token: int, spelling: str) -> None:
        self.of[token] = spelling
        self.symbol.setdefault(spelling, token)

    def split(self, letters: str) -> tuple[int, ...]:
        """The symbols that this model's encoder gives. None at all if it lacks one of the letters."""
        tokens: list[int] = []
        try:
            for number, run in enumerate(_CONTROL.split(letters)):
                tokens += [self.symbol[run]] if number % 2 else self.tokens.encode(run.encode("latin-1"))
        except Unspellable:
            return ()
        return tuple([self.symbol[self.of[token]] for token in tokens])


class VocabularyPair:
    def __init__(self, student: TokenBytes, teacher: TokenBytes, openers: Sequence[Opener] = ()) -> None:
        """`openers` are the student's and the teacher's, if they write tool calls otherwise."""
        shared = sorted(set(student.controls.values()) & set(teacher.controls.values()))
        letters = {name: chr(_STOP + 1 + number) for number, name in enumerate(shared)}
        self.student, self.teacher = Spellings(student, letters), Spellings(teacher, letters)
        self.openers = openers
        # One id beyond the teacher's own, spelt as the student's opener. It takes the place of the teacher's.
        self.call_token = teacher.vocab_size
        if openers:
            spelling = self.student.of[openers[0].token] or chr(_STOP + 1 + len(shared))
            self.student.spell(openers[0].token, spelling)
            self.teacher.of.append("")
            self.teacher.spell(self.call_token, spelling)

    @cached_property
    def has_same_tokens(self) -> bool:
        """Whether both split every text alike, and differ only in their ids and control tokens."""
        student, teacher = self.student.tokens, self.teacher.tokens
        if (pieces := set(student.text.values())) != set(teacher.text.values()):
            return False
        sample = b"".join(sorted(pieces, key=zlib.crc32)[:_SAMPLED_PIECES])
        ours, theirs = (side.pieces(side.encode(sample)) for side in (student, teacher))
        return ours == theirs

    def odd_tokens(self, answer: Sequence[int]) -> list[bool]:
        """Whether each token is one that the student's own encoder would not give there."""
        odd: list[bool] = []
        for is_text, run in groupby(answer, self.student.is_text):
            tokens = list(run)
            odd += self._odd(self.student.tokens.pieces(tokens)) if is_text else [False] * len(tokens)
        return odd

    def retokenize(self, answer: Sequence[int]) -> list[int]:
        """The teacher's tokens for the student's, leaving out those with no spelling. Raises Unspellable."""
        tokens = []
        for is_text, run in groupby(answer, self.student.is_text):
            if is_text:
                tokens += self._text(self.student.tokens.pieces(run))
            else:
                tokens += [self.teacher.symbol[spelling] for token in run if (spelling := self.student.of[token])]
        return [self.openers[1].token if token == self.call_token else token for token in tokens]

    def one_to_one(self, answer: Sequence[int]) -> int:
        """How many of the student's tokens are one token of the teacher's too."""
        ours, theirs = (
            _spans([len(side.of[token]) for token in tokens])
            for side, tokens in ((self.student, answer), (self.teacher, self.retokenize(answer)))
        )
        return len(set(ours) & set(theirs))

    def _text(self, pieces: list[bytes]) -> list[int]:
        """The teacher's own split, but cut at the edges of each token that the student's encoder would not give.

        Otherwise the teacher would rate the usual spelling, and an odd one would earn a large advantage.
        """
        data, teacher = b"".join(pieces), self.teacher.tokens
        encoded, is_odd = teacher.encode(data), self._odd(pieces)
        if not any(is_odd):
            return encoded
        odd = list(compress(_spans(list(map(len, pieces))), is_odd))
        at_span = dict(zip(_spans([len(teacher.text[token]) for token in encoded]), encoded, strict=True))
        within_odd = {place for start, end in odd for place in range(start + 1, end)}
        cuts = sorted({edge for span in (*at_span, *odd) for edge in span} - within_odd)
        covers = ([at_span[a, b]] if (a, b) in at_span else teacher.cover(data[a:b]) for a, b in pairwise(cuts))
        return [token for cover in covers for token in cover]

    def _odd(self, pieces: list[bytes]) -> list[bool]:
        student = self.student.tokens
        if (usual := student.pieces(student.encode(b"".join(pieces)))) == pieces:
            return [False] * len(pieces)
        spans = set(_spans(list(map(len, usual))))
        return [span not in spans for span in _spans(list(map(len, pieces)))]


def _spans(lengths: list[int]) -> Iterator[tuple[int, int]]:
    return pairwise(accumulate(lengths, initial=0))
