"""The student's spellings as a tree of letters, which many strings walk at once."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from verl_opd.core.log_probs import NO_ID

_ROOT = 0
_LETTERS = sys.maxunicode + 1


def letters_of(spellings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """All their letters in a row, and where each spelling starts in it, with the end last."""
    letters = np.frombuffer("".join(spellings).encode("utf-32-le"), dtype="<u4").astype(np.int64)
    return letters, np.cumsum([0, *map(len, spellings)])


class PrefixTree:
    """A node is a prefix of some spelling. `longest[node]` is the longest token that it starts with, or NO_ID."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        prefixes = sorted({spelling[:end] for spelling in symbols for end in range(len(spelling) + 1)})
        # Sorted, each prefix follows its parent.
        nodes, longest, edges = {"": _ROOT}, [NO_ID], [-1]
        for prefix in prefixes[1:]:
            parent, nodes[prefix] = nodes[prefix[:-1]], len(nodes)
            longest.append(symbols.get(prefix, longest[parent]))
            edges.append(parent * _LETTERS + ord(prefix[-1]))
        self.longest = np.array(longest)
        self._targets = np.argsort(edges)
        self._edges = np.array(edges)[self._targets]

    def walk(self, nodes: np.ndarray, letters: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """From each node, the deepest one on the way along `letters[start:end]`."""
        nodes, places, going = nodes.copy(), starts.copy(), np.flatnonzero(starts < ends)
        while len(going):
            edges = nodes[going] * _LETTERS + letters[places[going]]
            found = np.searchsorted(self._edges, edges, side="right") - 1
            exists = self._edges[found] == edges
            going = going[exists]
            nodes[going] = self._targets[found[exists]]
            places[going] += 1
            going = going[places[going] < ends[going]]
        return nodes

    def find(self, letters: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The same from the root."""
        return self.walk(np.full_like(starts, _ROOT), letters, starts, ends)
