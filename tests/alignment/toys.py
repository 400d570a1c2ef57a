"""Vocabularies of a few words, and models that are tables of random numbers."""

import functools
import itertools
import random
import zlib

import torch

from tests.support.byte_reference import STOP, by_longest_match
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.symbols import SharedVocabulary, top_symbols
from verl_opd.teachers.alignment.token_bytes import TokenBytes


class Toy:
    """Id 0 stops. It splits a text by longest match."""

    def __init__(self, words, seed=0):
        self.words, self._seed = [STOP, *map(tuple, words)], seed
        text = {token: word.encode() for token, word in enumerate(words, start=1)}
        self.tokens = TokenBytes(text, {}, [0], len(self.words), lambda string: self.ids(self.split(tuple(string))))
        self.probs = functools.cache(lambda history: self.logits(history).softmax(0).tolist())

    @classmethod
    def random(cls, rng, size=5):
        longer = ["".join(letters) for length in (2, 3) for letters in itertools.product("ab", repeat=length)]
        return cls(["a", "b", *rng.sample(longer, size)], rng.random())

    def split(self, letters):
        return by_longest_match(letters, self.words[1:])

    def ids(self, words):
        return [self.words.index(word) for word in words]

    def logits(self, history):
        rng = random.Random(zlib.crc32(repr((self._seed, history)).encode()))
        return torch.tensor([rng.gauss(0, 1) for _ in self.words], dtype=torch.float64)

    def scores(self, words, k):
        logits = torch.stack([self.logits(tuple(words[:end])) for end in range(len(words))])
        vocabulary = SharedVocabulary(len(self.words), (0,), merge_stops=True)
        return top_symbols(LogitsHead(logits), k, torch.tensor(self.ids(words)), vocabulary)
