"""The bounds and the target of the comparison by bytes, leaf by leaf. For ASCII text, and with no code of the package.

A word is a tuple of letters. A cell is one of the student's words, TAIL or ANY.
"""

import itertools
from collections import Counter, defaultdict
from itertools import accumulate

TAIL, ANY = "tail", "any"
AFTER_SPACE = [tuple(after) for after in (" a", "a", "1", " 1", "\na", "\n  a", "  a", "    a", "")]


def edges(words):
    return list(accumulate(map(len, words), initial=0))


def begins(letters, word):
    return letters[: len(word)] == word


def longest_prefix(letters, among):
    return max((word for word in among if begins(letters, word)), key=len, default=None)


def is_space(letters):
    return all(letter in (" ", "\t", "\r", "\n") for letter in letters)


def regroups_digits(split):
    numbers = (digits for length in (3, 4, 5) for digits in itertools.product("123", repeat=length))
    return any(
        set(edges(split(each[:-1]))[:-1]) != set(edges(split(each))) - {len(each) - 1, len(each)} for each in numbers
    )


class Pair:
    """Each side is its set of words, and a function that splits letters or gives [] if it cannot."""

    def __init__(self, ours, our_split, theirs, their_split):
        self.ours, self.split, self.their_split = ours, our_split, their_split
        self.shared = {word for word in ours & theirs if not is_space(word)}
        self.pairs = {pair for word in ours for pair in itertools.pairwise(word)}
        self.teacher_regroups = regroups_digits(their_split)
        has_numbers = any(a.isdigit() and b.isdigit() for a, b in self.pairs)
        self.open_digits = has_numbers and (self.teacher_regroups or regroups_digits(our_split))
        self.long_splits = [pieces for word in theirs if len(pieces := our_split(word)) > 1]

    def joins(self, before, after):
        return before is not None and (is_space([before]) or (before, after) in self.pairs)

    def can_grow(self, letters):
        return any(word != letters and begins(word, letters) for word in self.ours)

    def may_go_on(self, word):
        return self.teacher_regroups and word[-1].isdigit()

    def count_beginning(self, words):
        return sum(pieces[: len(words)] == words for pieces in self.long_splits)

    def splits(self, before, word):
        text = before + word
        if is_space(text[-1:]):
            afters = [after for after in AFTER_SPACE if not word or self.their_split(word + after)[:1] == [word]]
            return [each for after in afters if (each := self._before_a_word(text, after))] or [self.split(text)]
        starts = edges(self.split(text))[:-2]
        if self.open_digits and text[-1].isdigit():
            digits = len(list(itertools.takewhile(str.isdigit, text[::-1][:6])))
            starts = [*edges(self.split(text))[:-1], *range(len(text) - digits + 1, len(text))]
        lasts = {a: ANY if self.may_go_on(text) else longest_prefix(text[a:], self.ours) for a in starts}
        return [self.split(text), *([*self.split(text[:a]), lasts[a]] for a in starts if self.can_grow(text[a:]))]

    def _before_a_word(self, text, after):
        pieces, kept = self.split(text + after), []
        for piece, start in zip(pieces, edges(pieces), strict=False):
            if start + len(piece) > len(text) and not is_space(piece[-1:]):
                last = ANY if piece in self.shared else longest_prefix(text[start:], self.ours)
                return [*kept, last] if start < len(text) else kept
            kept.append(piece)
        return kept


class Bounds:
    """Of one answer. `tops[j]` has the teacher's top k as (word or None, probability), and `own[j]` is of its word."""

    def __init__(self, pair, answer, is_odd, retokenized, tops, own, rests):
        self.pair, self.answer, self.is_odd, self.retokenized = pair, answer, is_odd, retokenized
        self.text, self.edges, self.count = sum(answer, ()), edges(answer), len(answer)
        self.is_inside = [edge not in edges(retokenized) for edge in self.edges]
        self.leaves, self.unseen, reach = [], {}, 1.0
        for j, place in enumerate(edges(retokenized)[:-1]):
            self.leaves += [(reach * mass, exits) for mass, exits in self._step(j, place, tops[j], own[j], rests[j])]
            if place in self.edges:
                self.unseen[self.edges.index(place)] = reach * tops[j][-1][1], reach * rests[j]
            reach *= own[j]

        def staying(which, last):
            ends = [(mass, which([t for t, _, _ in exits])) for mass, exits in self.leaves]
            return [sum(mass for mass, end in [*ends, (reach, last)] if end >= t) for t in range(self.count + 1)]

        self.least = staying(min, self.count - pair.can_grow(answer[-1]))
        self.likeliest = staying(lambda tokens: tokens[0], self.count)
        self.hidden = [sum(self._unseen(a, answer[a:t]) for a in range(t)) for t in range(self.count + 1)]
        self.most = [mass + more for mass, more in zip(staying(max, self.count), self.hidden, strict=True)]

    def _unseen(self, t, words):
        each, together = self.unseen.get(t, (0, 0))
        return min(each * self.pair.count_beginning(words), together)

    def _letter_before(self, t):
        return None if t == 0 or self.is_odd[t - 1] else self.answer[t - 1][-1]

    def _step(self, j, place, top, own, rest):
        """Each leaf's probability and exits, the likeliest first. An exit is a token, a cell, and what folds to it."""
        pair, read, t = self.pair, self.retokenized[j], max(t for t, edge in enumerate(self.edges) if edge <= place)
        is_within = place not in self.edges
        before, window = self.text[place - 1] if is_within else self._letter_before(t), max(0, t - (not is_within))
        first = self.answer[window][0]
        window -= pair.joins(self._letter_before(window), first) and (pair.open_digits or not first.isdigit())
        for word, mass in top:
            if word == read:
                continue
            pieces = pair.split(word) if word else []
            joins = bool(pieces) and pair.joins(before, word[0])
            is_alike = bool(pieces) and mass > 0.02 * own and (begins(word, read) or begins(read, word))
            is_alike = is_alike and (is_within or read != self.answer[t] or pair.may_go_on(word))
            is_open = bool(pieces) and (is_space(word[-1:]) or (pair.open_digits and word[-1].isdigit()))
            if not (is_alike or (pieces and mass > 0.02 and (joins or is_within or is_open))):
                if is_within:
                    rest += mass
                else:
                    yield mass, [self._exit(pieces, t, t)]
            elif joins and word[0] != read[0] and mass < 0.15 and not is_space([before]):
                yield mass, [(each, ANY, 0) for each in range(t, window - 1, -1)]
            else:
                exits = self._exits(window if joins or is_within else t, t, place, word)
                last = self._last_exit(word, place) if is_alike else 0
                yield mass, exits + [(each, ANY, 0) for each in range(exits[0][0], last + 1) if last > exits[0][0]]
        yield rest, self._exits(t, t, place, ()) if is_within else [(t, TAIL, 0)]

    def _exit(self, pieces, t, at_step):
        while pieces and self.answer[t : t + 1] == pieces[:1]:
            pieces, t = pieces[1:], t + 1
        return (t, pieces[0], self._folds(t, pieces[0], at_step) * (len(pieces) == 1)) if pieces else (t, TAIL, 0)

    def _folds(self, t, cell, at_step):
        return 1 + ((self.is_inside[t] or t > at_step) and not is_space(cell))

    def _exits(self, anchor, at_step, place, word):
        exits = []
        for pieces in self.pair.splits(self.text[self.edges[anchor] : place], word):
            t, cell, folds = self._exit(pieces, anchor, at_step)
            exits.append((t, ANY if cell == TAIL else cell, folds))
            if cell == TAIL and self.pair.can_grow(own := self.answer[t - 1]):
                exits.append((t - 1, own, self._folds(t - 1, own, at_step)))
        return exits

    def _last_exit(self, word, place):
        end = place + len(word)
        if not begins(self.text[place:], word) or is_space(word[-1:]):
            return 0
        digits = len(list(itertools.takewhile(str.isdigit, self.text[end:][:6])))
        if digits and self.pair.may_go_on(word):
            return sum(edge <= end + digits for edge in self.edges) - 1
        later = [(t, edge) for t, edge in enumerate(self.edges) if edge > end][:3]
        passed = [t for t, edge in later if self.pair.their_split(self.text[place:edge])[:1] == [word]]
        return max(passed, default=sum(edge <= end for edge in self.edges) - 1)

    def cells(self, t, k):
        """The floor, ceiling and folding of the k cells that are kept, and of TAIL. Masses are of whole texts."""
        own, pair = self.answer[t], self.pair
        low, high, folds = Counter(), Counter(), defaultdict(int, {own: 1})
        for mass, exits in self.leaves:
            places = {(token, cell) for token, cell, _ in exits}
            for cell in {cell for token, cell in places if token == t}:
                low[cell] += mass * (len(places) == 1 and cell != ANY)
                high[cell] += mass
                folds[cell] = max(folds[cell], *(level for *place, level in exits if place == [t, cell]))
        low[own], high[own] = self.least[t + 1] * (not self.is_odd[t]), self.most[t + 1]
        loose = high.pop(ANY, 0) + high[own] * self.is_odd[t] + self.hidden[t]
        named, before = [cell for cell in high if cell != TAIL], dict(high)
        for short, long in itertools.permutations(named, 2):
            is_open = folds[short] and short != own and not is_space(short)
            if is_open and begins(long, short) and self.folds_to(long, short, folds[short]):
                low[short], high[long] = 0, high[long] + before[short]
        unseen = {cell: self._unseen(t, [cell]) for cell in named}
        high.update({cell: mass for cell, mass in unseen.items() if cell != own})
        low[TAIL] = max(0, low[TAIL] - min(sum(unseen.values()), self.unseen.get(t, (0, 0))[1]))
        others = sorted(set(named) - {own}, key=lambda cell: -low[cell] - high[cell])
        for cell in others[k - 1 :]:
            if cell in pair.shared and not self.is_inside[t]:
                low[TAIL], high[TAIL] = low[TAIL] + low[cell], high[TAIL] + high[cell]
            else:
                loose += high[cell]
        return {cell: (low[cell], high[cell] + loose, folds[cell]) for cell in [own, *others[: k - 1], TAIL]}

    def folds_to(self, long, short, folds):
        return folds == 2 or (folds == 1 and len(longest_prefix(long, self.pair.shared) or ()) <= len(short))

    def masses(self, q):
        """Before each token and after the last, given the student's probability of each."""
        forward = [self.most[0]]
        for t in range(self.count):
            forward.append(sorted([forward[-1] * q[t], self.least[t + 1], self.most[t + 1]])[1])
        backward = [forward[-1]]
        for t in reversed(range(self.count)):
            backward.insert(0, sorted([backward[0] / q[t], self.least[t], self.most[t]])[1])
        return [sorted(three)[1] for three in zip(forward, backward, self.likeliest, strict=True)]


def nearest(q, low, high):
    """Lists by cell. Within 1e-5 of a sum of 1, the student's masses are scaled no further."""

    def clamped(factor):
        return [min(max(factor * mass, a), b) for mass, a, b in zip(q, low, high, strict=True)]

    sign = 1 if sum(clamped(1)) > 1 else -1
    near, far = 1, 2.718281828 ** (-2 if sign > 0 else 62)
    for _ in range(60):
        middle = (near * far) ** 0.5
        near, far = (middle, far) if sign * (sum(clamped(middle)) - 1) > 1e-5 else (near, middle)
    return [mass / sum(clamped(near)) for mass in clamped(near)]
