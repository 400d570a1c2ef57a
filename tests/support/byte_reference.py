"""The comparison by bytes, one token at a time and in float64, for ASCII text. It shares no code with the package.

A word is a tuple of letters. A stop token is the one letter STOP, and another special token the one letter of its name.
"""

import functools
import math
from collections import defaultdict
from itertools import groupby, pairwise

import torch
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.byte_bounds import TAIL, Bounds, Pair, begins, edges, longest_prefix, nearest
from tests.support.tiny_models import chat, load_model

STOP = ("stop",)


class Speaker:
    def __init__(self, folder):
        self.model, self.tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
        self._words, self.split = self.words(()), functools.cache(self.split)

    def words(self, stop_names):
        """By id; padding has none."""
        names, words = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer))), {}
        for token, name in enumerate(names):
            if name.startswith("<0x"):
                words[token] = (chr(int(name[1:-1], 16)),)
            elif name.startswith("<"):
                words[token] = STOP if name in stop_names else (name,)
            else:
                words[token] = tuple(name.replace("Ġ", " ").replace("▁", " "))
        return words

    def split(self, letters):
        """[] if it lacks one. A special token in front keeps SentencePiece from adding a space."""
        words = []
        for is_text, run in groupby(letters, lambda letter: len(letter) == 1):
            run = list(run)
            ids = self.tokenizer.encode("<start>" + "".join(run), add_special_tokens=False)[1:] if is_text else []
            words += [self._words[token] for token in ids] if is_text else [(letter,) for letter in run]
        return words if sum(words, ()) == tuple(letters) else []

    def prompt(self, text):
        rendered = self.tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(rendered, add_special_tokens=False)


def spans(words):
    return list(pairwise(edges(words)))


def by_longest_match(letters, among):
    words, start, longest = [], 0, max(map(len, among))
    while start < len(letters):
        words.append(longest_prefix(letters[start : start + longest], among))
        start += len(words[-1])
    return words


def retell(answer, students_split, teachers_split, teachers_words):
    retokenized = []
    for is_text, run in groupby(answer, lambda word: len(word[0]) == 1):
        run = list(run)
        if not is_text:
            retokenized += run
            continue
        letters = sum(run, ())
        odd = [span for span in spans(run) if span not in spans(students_split(letters))]
        own = teachers_split(letters)
        cuts = [
            place
            for place in range(len(letters) + 1)
            if any(place in span for span in odd) or (place in edges(own) and not any(a < place < b for a, b in odd))
        ]
        for start, end in pairwise(cuts):
            retokenized += by_longest_match(letters[start:end], teachers_words)
    return retokenized


def odd_tokens(answer, split):
    runs = [list(run) for _, run in groupby(answer, lambda word: len(word[0]) == 1)]
    odd = [span not in spans(split(sum(run, ()))) for run in runs for span in spans(run)]
    return odd if len(answer[-1][0]) > 1 else [*odd[:-3], *[False] * len(odd[-3:])]


def compared(bounds, q, words, k, earlier=None):
    """For each token: the student and the target on its cells, and the log of both at the token itself.

    `q` is [T, V], `words` are by id, and `earlier` is `q` before the batch's first update.
    """
    answer, found = bounds.answer, []
    twins = [[token for token in words if words[token] == word] for word in answer]
    own, before = (
        [row[its].sum() for row, its in zip(each, twins, strict=True)]
        for each in (q, q if earlier is None else earlier)
    )
    masses = bounds.masses([each.item() for each in before])
    for t in range(len(answer)):
        cells, top, members = bounds.cells(t, k), q[t].topk(k).indices.tolist(), defaultdict(list)
        for token in range(q.shape[1]):
            its = words.get(token, ())
            takers = [cell for cell in cells if begins(its, cell) and bounds.folds_to(its, cell, cells[cell][2])]
            members[its if its in cells else max(takers, key=len) if takers and token in top else TAIL].append(token)
        ours = torch.stack([q[t, members[cell]].sum() for cell in cells]) + 1e-300
        low, high = ([its[side] / masses[t] for its in cells.values()] for side in (0, 1))
        p = min(masses[t + 1] / masses[t], before[t].item() / math.e if bounds.is_odd[t] else math.inf)
        low[0] = high[0] = min(max(p + (ours[0] - own[t]).item(), low[0]), high[0])
        theirs = torch.tensor([mass or math.exp(-30) for mass in nearest(ours.tolist(), low, high)], dtype=q.dtype)
        found.append((ours, theirs, own[t].log(), math.log(p)))
    return found


@functools.cache
def _pair(student, teacher, ours, theirs):
    return Pair(ours, student.split, theirs, teacher.split)


class Comparison:
    """Of one answer. Each list has an entry for each token that the teacher can read."""

    def __init__(self, student, teacher, text, response, k=8, more_stops=()):
        stops = {student.tokenizer.eos_token, teacher.tokenizer.eos_token}
        ours, theirs = student.words(stops | set(more_stops)), teacher.words(stops)
        both = set(ours.values()) & set(theirs.values())
        ours, theirs = ({i: w for i, w in side.items() if len(w[0]) == 1 or w in both} for side in (ours, theirs))
        has_word = [token in ours for token in response]
        self.mask, their_words = list(map(int, has_word)), frozenset(theirs.values())
        answer, retokenized = [], []
        for is_kept, run in groupby(response, ours.__contains__):
            words = [ours[token] for token in run] if is_kept else []
            answer, retokenized = answer + words, retokenized + retell(words, student.split, teacher.split, their_words)
        id_of = {word: token for token, word in theirs.items()}
        if "<end>" in stops:  # which ends a turn in every template here
            id_of[STOP] = teacher.tokenizer.convert_tokens_to_ids("<end>")
        self.retokenized, self.one_to_one = (
            [id_of[word] for word in retokenized],
            len(set(spans(answer)) & set(spans(retokenized))),
        )
        self.tokens = []
        if not answer:
            return

        with torch.no_grad():
            p = reference.response_logits(teacher.model, teacher.prompt(text), self.retokenized).double().softmax(-1)
        tops, own, rests = [], [], []
        for row, word, token in zip(p.tolist(), retokenized, self.retokenized, strict=True):
            stop = STOP, sum(mass for its, mass in enumerate(row) if theirs.get(its) == STOP)
            entries = [stop, *((theirs.get(its), mass) for its, mass in enumerate(row) if theirs.get(its) != STOP)]
            tops.append(sorted(entries, key=lambda entry: -entry[1])[:k])
            seen = {*tops[-1], stop if word == STOP else (word, row[token])}
            own.append(sum(mass for its, mass in seen if its == word))
            rests.append(max(0, 1 - sum(mass for _, mass in seen)))
        pair = _pair(student, teacher, frozenset(ours.values()), their_words)
        self.bounds = Bounds(pair, answer, odd_tokens(answer, student.split), retokenized, tops, own, rests)
        q = reference.response_logits(student.model, student.prompt(text), response).double().softmax(-1)[has_word]
        self.tokens = compared(self.bounds, q, ours, k)
        self.log_policy = q[range(len(answer)), torch.tensor(response)[has_word]].log()

    def divergences(self, function=reference.kl, tail="bucket"):
        sides = [each[:2] if tail == "bucket" else [x[:-1] / x[:-1].sum() for x in each[:2]] for each in self.tokens]
        return torch.stack([function(*each) for each in sides])

    def log_ratios(self):
        return torch.stack([log_p - log_q for _, _, log_q, log_p in self.tokens])

    def teacher_term_losses(self, discount=0.0):
        d = self.log_ratios().tolist()
        to_go = [sum(discount**lag * later for lag, later in enumerate(d[t:])) for t in range(len(d))]
        return -torch.tensor(to_go) * (self.log_policy - self.log_policy.detach()).exp()
