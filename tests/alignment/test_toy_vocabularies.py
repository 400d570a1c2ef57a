"""Vocabularies so small that every answer can be listed."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from tests.alignment.toys import SIZE, Toy
from tests.alignment.writers import Answers, Writer
from tests.support import byte_reference, reference
from tests.support.byte_bounds import Bounds, Pair
from tests.support.byte_reference import STOP
from verl_opd.core.comparison import DivergenceChoice, topk_outputs
from verl_opd.core.divergences import forward_kl, reverse_kl

LONGEST = 3
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in itertools.product("ab", repeat=length)]


def direct(function):
    return lambda student, target: topk_outputs(student, target, None, DivergenceChoice(function))["divergence"]


def teacher_term(student, target):
    return (student.sampled - target.sampled).detach() * student.sampled


def random_pair(seed, with_prefixes, least=0.02):
    rng = random.Random(seed)
    weights = [rng.random() ** 2 + least for _ in TEXTS]
    chances = {text: weight / sum(weights) for text, weight in zip(TEXTS, weights, strict=True)}
    student, teacher = (Toy.random(rng, with_prefixes) for _ in range(2))
    return student, Writer(teacher.tokens, chances), chances


def distance_after_training(student, teacher, chances, loss, steps=60):
    """A table of logits learns on the exact expected gradient. Gives the total variation between both models' texts."""
    words, pasts = ["", *map("".join, student.words[1:])], [()]

    def allowed(past):
        return [token for token, word in enumerate(words) if len(word) + sum(len(words[i]) for i in past) <= LONGEST]

    for past in pasts:
        pasts += [(*past, token) for token in allowed(past)[1:]]
    is_barred = torch.tensor([[token not in allowed(past) for token in range(SIZE)] for past in pasts])
    rows = torch.tensor([pasts.index(past[:t]) for past in pasts for t in range(len(past) + 1)])
    answers = Answers([(*past, 0) for past in pasts], student.tokens, teacher, SIZE)
    logits = torch.zeros(is_barred.shape, requires_grad=True)
    optimizer = torch.optim.Adam([logits], betas=(0.5, 0.9))
    for step in range(steps):
        cells, target = answers.compared(logits.masked_fill(is_barred, -30)[rows])
        drawn = torch.zeros(len(pasts)).index_add(0, answers.owners, cells.sampled.detach()).exp()
        optimizer.param_groups[0]["lr"] = 0.3 * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        (drawn[answers.owners] @ loss(cells, target)).backward()
        optimizer.step()
    written = Counter()
    for past, chance in zip(pasts, drawn.tolist(), strict=True):
        written["".join(words[token] for token in past)] += chance
    return sum(abs(written[text] - chances[text]) for text in TEXTS) / 2


@pytest.mark.parametrize(
    "loss", [direct(reverse_kl), direct(forward_kl), teacher_term], ids=["reverse", "forward", "term"]
)
@pytest.mark.parametrize("with_prefixes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_student_ends_with_its_teachers_texts(with_prefixes, loss):
    distances = [distance_after_training(*random_pair(seed, with_prefixes), loss) for seed in range(10)]
    print(f"mean {sum(distances) / 10:.3f}, worst {max(distances):.3f}")
    assert sum(distances) / 10 <= 0.05


@pytest.mark.parametrize("seed", range(20))
def test_where_every_prefix_is_a_word_a_perfect_student_gets_no_teacher_term_and_no_gradient(seed):
    toy, teacher, chances = random_pair(seed, with_prefixes=True, least=0.5)  # so that no candidate is below 2%
    student = Writer(toy.tokens, chances)
    logits = torch.cat([student.logits(answer) for answer in student.answers]).requires_grad_()
    cells, target = Answers(student.answers, toy.tokens, teacher, SIZE).compared(logits)
    errors = (
        (target.sampled - cells.sampled).abs().max(),
        torch.autograd.grad(direct(reverse_kl)(cells, target).sum(), logits)[0].abs().max(),
    )
    assert max(errors) < 1e-3


@pytest.mark.parametrize("chance", [0.5, 0.9])
@pytest.mark.parametrize(
    "loss", [direct(reverse_kl), direct(forward_kl), teacher_term], ids=["reverse", "forward", "term"]
)
@pytest.mark.parametrize(("ours", "theirs"), itertools.permutations(["a b", "a b ab"]))
def test_a_token_that_only_one_side_has_keeps_its_chance(ours, theirs, loss, chance):
    chances = Counter({"ab": chance, "a": 1 - chance})
    assert distance_after_training(Toy(ours.split()), Writer(Toy(theirs.split()).tokens, chances), chances, loss) < 0.02


@pytest.mark.parametrize("seed", range(30))
def test_values_and_gradients_match_the_reference(seed):
    """Half of the answers are split as the student's encoder would, and a third are cut off."""
    rng, k = random.Random(seed), 2 + seed % 4
    student, teacher = Toy.random(rng), Toy.random(rng)
    answer = rng.choices(student.words[1:], k=8)
    answer = [*(student.split(sum(answer, ())) if seed % 2 else answer), *[STOP] * (seed % 3 > 0)]
    logits = student.logits(student.ids(answer)).requires_grad_()
    cells, target = Answers([student.ids(answer)], student.tokens, teacher, k).compared(logits)

    retokenized = byte_reference.retell(answer, student.split, teacher.split, teacher.words)
    p = teacher.logits(teacher.ids(retokenized)).softmax(dim=1).tolist()
    tops = [sorted(zip(teacher.words, row, strict=False), key=lambda entry: -entry[1])[:k] for row in p]
    own = [row[token] for row, token in zip(p, teacher.ids(retokenized), strict=True)]
    rests = [1 - sum((dict(top) | {word: its}).values()) for top, word, its in zip(tops, retokenized, own, strict=True)]
    pair = Pair(set(student.words), student.split, set(teacher.words), teacher.split)
    bounds = Bounds(pair, answer, byte_reference.odd_tokens(answer, student.split), retokenized, tops, own, rests)
    tokens = byte_reference.compared(bounds, logits.softmax(dim=1), dict(enumerate(student.words)), k)
    found, expected = direct(reverse_kl)(cells, target), torch.stack([reference.kl(*each[:2]) for each in tokens])
    assert target.sampled.tolist() == pytest.approx([each[3] for each in tokens], abs=1e-5)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(values.sum(), logits)[0] for values in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_with_the_same_words_the_target_is_the_teachers_top_k_however_an_answer_is_split(seed):
    rng, k = random.Random(seed), 3
    student = Toy.random(rng)
    teacher = Toy(rng.sample(list(map("".join, student.words[1:])), len(student.words) - 1), seed)
    answer = rng.choices(student.words[1:], k=12)
    _, target = Answers([student.ids(answer)], student.tokens, teacher, k).compared(student.logits(student.ids(answer)))
    log_p = teacher.logits(teacher.ids(answer)).log_softmax(dim=1)
    top = log_p.topk(k)
    assert [[student.words[i] for i in row] for row in target.ids] == [
        [teacher.words[i] for i in row] for row in top.indices
    ]
    torch.testing.assert_close(target.log_probs, top.values, rtol=0, atol=1e-6)
    torch.testing.assert_close(target.sampled, log_p[range(12), teacher.ids(answer)], rtol=0, atol=1e-6)


def test_an_answer_of_20000_unlikely_tokens_keeps_its_precision():
    student, teacher = Toy(["a", "b"]), Toy(["a", "b", "ab"])
    logits = torch.tensor([0.0, 0, -20, 0, *[-100] * (SIZE - 4)])
    scorer = SimpleNamespace(tokens=teacher.tokens, logits=lambda ids: logits.expand(len(ids), -1))
    _, target = Answers([[2] * 20_000], student.tokens, scorer, 4).compared(torch.zeros(20_000, SIZE))
    torch.testing.assert_close(target.sampled, logits.log_softmax(0)[2].expand(20_000), rtol=0, atol=1e-5)


def test_a_broken_teachers_nan_reaches_the_scores_that_are_checked():
    scorer = SimpleNamespace(
        tokens=Toy(["a", "b", "ab"]).tokens, logits=lambda ids: torch.full((len(ids), SIZE), torch.nan)
    )
    assert Answers([[1, 2, 1, 0]], Toy(["a", "b"]).tokens, scorer, 4).floors.sampled.isnan().all()


def test_the_example_of_the_manual():
    student, teacher = Toy(["4", "5", "7"]), Toy(["4", "47", "5", "7"])
    scorer = Writer(teacher.tokens, {"47": 0.54, "4": 0.36, "5": 0.1})
    answers = Answers([[1, 0], [1, 3, 0]], student.tokens, scorer, 4)
    _, target = answers.compared(torch.tensor([0.0, 0, 0, 0, *[-30] * (SIZE - 4)]).expand(5, -1))
    cells = [
        {"".join(student.words[i]): p for i, p in zip(ids, probs, strict=True) if p > 1e-4}
        for ids, probs in zip(target.ids.tolist(), target.log_probs.exp().tolist(), strict=True)
    ]
    assert cells[0] == cells[2] == pytest.approx({"4": 0.9, "5": 0.1}, abs=1e-4)
    assert cells[1] == pytest.approx({"7": 0.6, "stop": 0.4}, abs=1e-4)
    assert cells[3]["7"] == pytest.approx(0.6, abs=1e-4) and answers.floors.log_probs[3].exp().sum() == pytest.approx(
        0.6
    )
