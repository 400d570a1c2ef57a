"""Vocabularies of a few words, and models that are tables of random numbers."""

import itertools
import random
import zlib

import torch

from tests.support.byte_reference import STOP, by_longest_match
from verl_opd.teachers.alignment.token_bytes import TokenBytes

SIZE = 12  # padded alike, so that a top k can hold all words of both sides


class Toy:
    """Id 0 stops. It splits a text by longest match."""

    def __init__(self, words, seed=0):
        self.words, self._seed = [STOP, *map(tuple, words)], seed
        text = {token: word.encode() for token, word in enumerate(words, start=1)}
        self.tokens = TokenBytes(text, {}, [0], SIZE, lambda string: self.ids(self.split(tuple(string))))

    @classmethod
    def random(cls, rng, with_prefixes=False):
        longer = ["".join(letters) for length in (2, 3) for letters in itertools.product("ab", repeat=length)]
        words = rng.sample(longer, 4)
        return cls(sorted({"a", "b", *words, *(word[:2] for word in words if with_prefixes)}), rng.random())

    def split(self, letters):
        """[] if it lacks one of them."""
        return by_longest_match(letters, self.words) if all((each,) in self.words for each in letters) else []

    def ids(self, words):
        return [self.words.index(word) for word in words]

    def logits(self, answer):
        """[T, SIZE], before each of the answer's ids."""
        rngs = (random.Random(zlib.crc32(repr((self._seed, tuple(answer[:t]))).encode())) for t in range(len(answer)))
        rows = [[rng.gauss(0, 1.5) - 20 * (token >= len(self.words)) for token in range(SIZE)] for rng in rngs]
        return torch.tensor(rows, dtype=torch.float64)
