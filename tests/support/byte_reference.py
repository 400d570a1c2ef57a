"""The comparison by bytes, one token at a time and in float64, for ASCII text. It shares no code with the package.

A word is a tuple of letters. A stop token is the one letter STOP, and another special token the one letter of its name.
"""

from collections import defaultdict
from itertools import accumulate, groupby, pairwise

import torch
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.tiny_models import chat, load_model

STOP = ("stop",)


class Speaker:
    def __init__(self, folder):
        self.model, self.tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)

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
        """A special token in front keeps SentencePiece from adding a space."""
        names = self.tokenizer.tokenize("<start>" + "".join(letters))[1:]
        return [tuple(name.replace("Ġ", " ").replace("▁", " ")) for name in names]

    def prompt(self, text):
        rendered = self.tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(rendered, add_special_tokens=False)


def edges(words):
    return list(accumulate(map(len, words), initial=0))


def spans(words):
    return list(pairwise(edges(words)))


def longest_prefix(letters, among):
    return max((word for word in among if letters[: len(word)] == word), key=len, default=None)


def by_longest_match(letters, among):
    first = longest_prefix(letters, among)
    return [first, *by_longest_match(letters[len(first) :], among)] if letters else []


def retell(answer, students_split, teachers_split, teachers_words):
    retold = []
    for is_text, run in groupby(answer, lambda word: len(word[0]) == 1):
        run = list(run)
        if not is_text:
            retold += run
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
            retold += by_longest_match(letters[start:end], teachers_words)
    return retold


def teachers_cells(answer, t, retold, p, k, students_words, teachers_words):
    """`p[j]` is a list of (word or None, probability). Gives the cells (None is the tail) and whether t is inside."""
    (start, end), letters = spans(answer)[t], sum(answer, ())
    overlapped = [j for j, (a, b) in enumerate(spans(retold)) if a < end and b > start]
    begun = letters[edges(retold)[overlapped[0]] : start]
    paths = [letters[edges(retold)[overlapped[0]] : edges(retold)[j]] for j in overlapped]
    reachable = students_words if begun else students_words & {path + w for path in paths for w in teachers_words}
    cells, reach = defaultdict(float), 1.0
    for j, path in zip(overlapped, paths, strict=True):
        named = sorted(p[j], key=lambda entry: -entry[1])[:k]
        if (start, end) not in spans(retold):
            own = next(entry for entry in reversed(p[j]) if entry[0] == retold[j])
            named += [own] * (own not in named)
        for word, mass in [*named, (None, max(0, 1 - sum(mass for _, mass in named)))]:
            text = path + (word or ())
            is_ruled_out = begun and not (text[: len(begun)] == begun and len(text) > len(begun))
            if not is_ruled_out and not (word == retold[j] and j != overlapped[-1]):
                cells[longest_prefix(text[len(begun) :], reachable)] += reach * mass
        reach *= sum(mass for word, mass in named if word == retold[j])
    return {cell: mass / sum(cells.values()) for cell, mass in cells.items() if mass > 0}, bool(begun)


def students_cells(q, words, named, is_inside, k, shared):
    """The masses of `named`, and of the tail."""
    top, members = q.topk(k).indices.tolist(), defaultdict(list)
    for token in range(len(q)):
        cell = words.get(token)
        if cell and token in top:
            cell = longest_prefix(cell, set(named) | (set() if is_inside else shared))
        members[cell if cell in named else None].append(token)
    return torch.stack([q[members[cell]].sum() for cell in [*named, None]])


def divergence(q, words, cells, is_inside, k, shared, function, tail):
    named = [cell for cell in cells if cell]
    ours = students_cells(q, words, named, is_inside, k, shared) + 1e-300
    theirs = torch.tensor([*map(cells.get, named), cells.get(None, 1e-300)], dtype=torch.float64)
    if tail == "renormalize" and not is_inside:
        ours, theirs = ours[:-1] / ours[:-1].sum(), theirs[:-1] / theirs[:-1].sum()
    return reference.kl(theirs, ours) if is_inside else function(ours, theirs)


def chunks_of(answer, retold):
    """For each chunk, the places of its tokens on both sides."""
    shared = sorted(set(edges(answer)) & set(edges(retold)))
    return [
        [[place for place, (a, _) in enumerate(spans(words)) if start <= a < end] for words in (answer, retold)]
        for start, end in pairwise(shared)
    ]


class Comparison:
    """Of one answer. Each list has an entry for each token that the teacher can read."""

    def __init__(self, student, teacher, text, response, k=8, more_stops=()):
        stops = {student.tokenizer.eos_token, teacher.tokenizer.eos_token}
        ours, theirs = student.words(stops | set(more_stops)), teacher.words(stops)
        our_words, their_words = set(ours.values()), set(theirs.values())
        has_word = [token in ours and (len(ours[token][0]) == 1 or ours[token] in their_words) for token in response]
        self.mask = list(map(int, has_word))
        answer, retold = [], []
        for is_kept, run in groupby(zip(response, has_word, strict=True), lambda pair: pair[1]):
            words = [ours[token] for token, _ in run] if is_kept else []
            answer, retold = answer + words, retold + retell(words, student.split, teacher.split, their_words)
        id_of = {word: token for token, word in theirs.items()}
        if "<end>" in stops:  # which ends a turn in every template here
            id_of[STOP] = teacher.tokenizer.convert_tokens_to_ids("<end>")
        self.retold, self.chunks = [id_of[word] for word in retold], chunks_of(answer, retold)
        self.one_to_one = len(set(spans(answer)) & set(spans(retold)))
        if not answer:
            return

        self.q = reference.response_logits(student.model, student.prompt(text), response).double().softmax(-1)[has_word]
        with torch.no_grad():
            p = reference.response_logits(teacher.model, teacher.prompt(text), self.retold).double().softmax(-1)
        entries = [[(theirs.get(token), mass) for token, mass in enumerate(row)] for row in p.tolist()]
        entries = [
            [(STOP, sum(mass for word, mass in row if word == STOP)), *(each for each in row if each[0] != STOP)]
            for row in entries
        ]
        self.log_p = []
        for row, word, own in zip(entries, retold, self.retold, strict=True):
            seen = {
                *sorted(row, key=lambda entry: -entry[1])[:k],
                row[0] if word == STOP else (word, p[len(self.log_p), own].item()),
            }
            self.log_p.append(torch.tensor(sum(mass for its, mass in seen if its == word), dtype=torch.float64).log())
        self.log_q = [
            q[[token for token in ours if ours[token] == word]].sum().log()
            for q, word in zip(self.q, answer, strict=True)
        ]
        self.log_policy = self.q[range(len(answer)), torch.tensor(response)[has_word]].log()
        self.cells = [teachers_cells(answer, t, retold, entries, k, our_words, their_words) for t in range(len(answer))]
        self._words, self._k, self._shared = ours, k, our_words & their_words

    def divergences(self, function=reference.kl, tail="bucket"):
        rows = zip(self.q, self.cells, strict=True)
        return torch.stack([divergence(q, self._words, *its, self._k, self._shared, function, tail) for q, its in rows])

    def log_ratios(self):
        """d of each chunk."""
        return [sum(self.log_p[j] for j in theirs) - sum(self.log_q[t] for t in ours) for ours, theirs in self.chunks]

    def teacher_term_losses(self, discount=0.0):
        d = [each.item() for each in self.log_ratios()]
        to_go = [sum(discount**lag * later for lag, later in enumerate(d[number:])) for number in range(len(d))]
        advantages = torch.tensor([to_go[number] for number, (ours, _) in enumerate(self.chunks) for _ in ours])
        return -advantages * (self.log_policy - self.log_policy.detach()).exp()
