"""How much the teacher's tail may hide of tokens that the student splits into several."""

import numpy as np

from verl_opd.teachers.alignment.arrays import log_sums
from verl_opd.teachers.alignment.overlaps import Overlaps
from verl_opd.teachers.alignment.tables import Tables


class Unseen:
    """Masses are logs. They are by the student's T tokens, and −inf at one that starts inside the teacher's."""

    def __init__(self, tables: Tables, overlaps: Overlaps, log_each: np.ndarray, log_all: np.ndarray) -> None:
        """At each of the teacher's J tokens: the most that one token of its tail holds, and that all do together."""
        steps, is_inside, symbols = overlaps.teachers_token, overlaps.is_inside[:-1], overlaps.symbols.tolist()
        self._log_each, self.log_all = log_each[steps], np.where(is_inside, -np.inf, log_all[steps])
        found = []
        for anchor in np.flatnonzero((tables.first_counts[overlaps.symbols[:-1]] > 0) & ~is_inside).tolist():
            end = anchor + 1
            while count := tables.beginnings[tuple(symbols[anchor:end])]:
                found.append((anchor, end, count))
                end += 1
        anchors, ends, counts = np.array(found, dtype=int).reshape(-1, 3).T
        # [T + 1]: the most that they may add to the mass that is with the answer at each token.
        self.with_the_answer = log_sums(ends, self.log_most(anchors, counts), overlaps.count + 1)

    def log_most(self, token: np.ndarray, count: np.ndarray) -> np.ndarray:
        """Of `count` unseen tokens together."""
        return np.minimum(self._log_each[token] + np.log(count), self.log_all[token])
