"""Vocabularies so small that every continuation and every answer can be listed."""

import itertools
import math
import random
from collections import defaultdict

import pytest
import torch
from verl.utils.tensordict_utils import get_tensordict

from tests.alignment.toys import Toy
from tests.support import byte_reference, reference
from tests.support.batches import DenseBatch, run_loss, training_loss
from tests.support.byte_reference import STOP, edges, longest_prefix, spans
from tests.support.runs import ACTOR, LOSS
from verl_opd.core.cells import compare_cells
from verl_opd.core.chunks import Chunks
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec
from verl_opd.core.divergences import reverse_kl
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.integration import batch_layout
from verl_opd.integration.worker.byte_teachers import ByteTeachers
from verl_opd.teachers.alignment import projection
from verl_opd.teachers.alignment.pair import VocabularyPair
from verl_opd.teachers.alignment.projection import Projector


def aligned(student, teacher, answer, k):
    pair = VocabularyPair(student.tokens, teacher.tokens)
    ids, projector = pair.retokenize(student.ids(answer)), Projector(pair)
    retold = [teacher.words[token] for token in ids]
    found = projector.project(student.ids(answer), ids, teacher.scores(retold, k))
    return retold, *found.more.added_to(found.scores, torch.arange(len(answer))), projector.folding


def as_dict(cells, t, student):
    pairs = zip(cells.ids[t].tolist(), cells.log_probs[t].exp().tolist(), strict=True)
    found = {student.words[token]: mass for token, mass in pairs if token >= 0}
    return found | ({None: cells.tail[t].exp().item()} if cells.tail[t] > -25 else {})


def random_case(seed):
    """Half of the answers are split as the student's encoder would, and the others anyhow."""
    rng = random.Random(seed)
    student, teacher = Toy.random(rng), Toy.random(rng)
    answer = rng.choices(student.words[1:], k=6)
    return student, teacher, [*(student.split(sum(answer, ())) if seed % 2 else answer), STOP]


def summed_over_continuations(student, teacher, answer, t, retold):
    start, end = spans(answer)[t]
    overlapped = [j for j, (a, b) in enumerate(spans(retold)) if a < end and b > start]
    history, path = tuple(retold[: overlapped[0]]), tuple(retold[overlapped[0] : overlapped[-1]])
    begun, totals = sum(answer, ())[edges(retold)[overlapped[0]] : start], defaultdict(float)
    ends = {sum(path[:steps], ()) + word for steps in range(len(overlapped)) for word in teacher.words}
    for words in itertools.product(teacher.words, repeat=len(overlapped)):
        mass = math.prod(teacher.probs(history + words[:j])[token] for j, token in enumerate(teacher.ids(words)))
        followed = next((j for j, word in enumerate(path) if words[j] != word), len(path))
        text = sum(words[: followed + 1], ())
        if not begun:
            totals[longest_prefix(text, ends & set(student.words))] += mass
        elif text[: len(begun)] == begun and len(words[0]) > len(begun):
            totals[longest_prefix(text[len(begun) :], student.words)] += mass
    return {cell: mass / sum(totals.values()) for cell, mass in totals.items()}


@pytest.mark.parametrize("seed", range(30))
def test_the_cells_are_sums_over_all_continuations(seed):
    student, teacher, answer = random_case(seed)
    retold, cells, _, _ = aligned(student, teacher, answer, k=len(teacher.words))
    assert retold == byte_reference.retell(answer, student.split, teacher.split, teacher.words)
    for t in range(len(answer)):
        expected = summed_over_continuations(student, teacher, answer, t, retold)
        assert as_dict(cells, t, student) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("tail", ["bucket", "renormalize"])
@pytest.mark.parametrize("seed", range(20))
def test_a_top_k_with_the_students_side_folded(seed, tail, monkeypatch):
    monkeypatch.setattr(projection, "_BLOCK", 2)
    (student, teacher, answer), k = random_case(seed), 2 + seed % 3
    retold, cells, is_inside, folding = aligned(student, teacher, answer, k)
    logits = torch.stack([student.logits(tuple(answer[:t])) for t in range(len(answer))]).requires_grad_()
    sampling, choice = SamplingSpec(0.7, len(student.words)), DivergenceChoice(reverse_kl, tail=tail)
    sampled = torch.tensor(student.ids(answer))
    found = compare_cells(LogitsHead(logits), sampled, cells, is_inside, sampling, folding, k, choice)

    p = [list(zip(teacher.words, teacher.probs(tuple(retold[:j])), strict=True)) for j in range(len(retold))]
    ours, theirs = set(student.words), set(teacher.words)
    expected = []
    for t, q in enumerate(logits.softmax(dim=1)):
        its = byte_reference.teachers_cells(answer, t, retold, p, k, ours, theirs)
        assert (as_dict(cells, t, student), is_inside[t]) == (pytest.approx(its[0], rel=1e-5), its[1])
        words = dict(enumerate(student.words))
        expected.append(byte_reference.divergence(q, words, *its, k, ours & theirs, reference.kl, tail))
    expected = torch.stack(expected)
    torch.testing.assert_close(found["divergence"], expected, rtol=1e-5, atol=1e-6)
    gradients = [torch.autograd.grad(values.sum(), logits)[0] for values in (found["divergence"], expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(found["log_probs"], (logits / 0.7).log_softmax(dim=1)[range(len(answer)), sampled])


def test_the_example_of_the_manual():
    student, teacher = Toy([" ", " 8", " 9", "0", "06", "6", "8", "9"]), Toy([" ", "0", "6", "8", "9"])
    table = {(): {" ": 0.9, "stop": 0.1}, ((" ",),): {"8": 0.8, "9": 0.15, "6": 0.05}}
    teacher.logits = lambda history: torch.tensor(
        [table.get(history, {"0": 1}).get(word[0], 1e-20) for word in teacher.words]
    ).log()
    _, cells, _, _ = aligned(student, teacher, [(" ", "8"), ("0", "6")], k=2)
    found = {cell: mass for cell, mass in as_dict(cells, 0, student).items() if mass > 1e-9}
    assert found == pytest.approx({(" ", "8"): 0.72, (" ", "9"): 0.135, (" ",): 0.045, STOP: 0.1})


def every_answer(student, longest, may_stop):
    texts = (words for length in range(longest + 1) for words in itertools.product(student.words[1:], repeat=length))
    return [[*words, STOP][:longest] for words in texts if may_stop or len(words) == longest]


def gradients_of_every_answer(student, teacher, longest, may_stop=True):
    """Through the training loss, each answer weighted by its probability; and that of E[log q(y) − log p(x)]."""
    answers = every_answer(student, longest, may_stop)
    table = {tuple(y[:t]): student.logits(tuple(y[:t])) for y in answers for t in range(len(y))}
    parameters = torch.stack(list(table.values())).requires_grad_()
    place = {history: row for row, history in enumerate(table)}
    rows = torch.tensor([[place.get(tuple(y[:t]), 0) for t in range(longest)] for y in answers])
    logits = parameters[rows] - 200 * (not may_stop) * (torch.arange(len(student.words)) == 0)
    responses = torch.tensor([student.ids([*y, *[STOP] * longest][:longest]) for y in answers])
    mask = torch.arange(longest) < torch.tensor(list(map(len, answers)))[:, None]
    log_q = (logits.log_softmax(-1).gather(-1, responses[..., None])[..., 0] * mask).sum(dim=1)
    retold = [byte_reference.retell(y, student.split, teacher.split, teacher.words) for y in answers]
    log_p = [sum(math.log(teacher.probs(tuple(x[:j]))[own]) for j, own in enumerate(teacher.ids(x))) for x in retold]
    assert log_q.exp().sum().item() == pytest.approx(1)
    (exact,) = torch.autograd.grad((log_q.exp() * (log_q - torch.tensor(log_p))).sum(), parameters, retain_graph=True)

    overrides = ("algorithm=opd_pg", "algorithm.teacher_advantage.discount=1", f"{ACTOR}.loss_agg_mode=token-sum")
    facts, cells = {"vocab_size": len(teacher.words), "stop_ids": [0], "by_bytes": True}, {0: None}
    loss = training_loss(*overrides, f"{LOSS}.topk=2", vocab_size=len(student.words), teacher=facts, cells=cells)
    weights = {"rollout_is_weights": log_q.exp().detach()[:, None].expand(mask.shape), "advantages": 0.0 * mask}
    lengths, leaf = list(map(len, answers)), logits.detach().float().requires_grad_()
    batch = DenseBatch([1] * len(answers), lengths, mask, responses, leaf, leaf.detach().requires_grad_(), weights)
    data, pair = batch.as_nested(loss.spec, weights), VocabularyPair(student.tokens, teacher.tokens)
    own_tokens = [torch.tensor(pair.retokenize(student.ids(y))) for y in answers]
    routing = {batch_layout.TEACHER_RESPONSE: batch_layout.nested(own_tokens), batch_layout.TEACHER: 0 * rows[:, :1]}
    data.update(get_tensordict(routing))
    fields = [batch_layout.teacher_fields(teacher.scores(x, 2)) for x in retold]
    scored = {name: {row: its[name] for row, its in enumerate(fields)} for name in fields[0]}
    cells |= ByteTeachers(loss.spec, {0: pair}, torch.device("cpu")).align(data, scored)
    data.update(batch_layout.merged_teacher_fields(data, scored, 2, with_entropy=False))
    (found,) = torch.autograd.grad(logits, parameters, run_loss(loss, batch, data)[1].double())
    return found, exact


@pytest.mark.parametrize(
    ("ours", "theirs", "longest", "may_stop"),
    [
        ("a b ab ba aab", "a b", 3, True),
        ("a b ab ba", "b ba a ab", 3, True),
        ("a b", "a b aa ab ba bb", 4, False),
        ("aaa aab aba abb baa bab bba bbb", "a b aa ab ba bb", 2, False),
    ],
    ids=["longer tokens", "equal tokens", "shorter tokens", "crossing tokens"],
)
def test_at_discount_1_the_expected_gradient_is_that_of_the_sequences_kl(ours, theirs, longest, may_stop):
    found, exact = gradients_of_every_answer(Toy(ours.split(), 1), Toy(theirs.split(), 2), longest, may_stop)
    torch.testing.assert_close(found, exact, rtol=1e-4, atol=1e-6)


def test_a_chunk_that_ends_or_not_by_the_next_token_biases_only_the_later_tokens():
    """After `a`, a `b` is charged for the `a` too, and another `a` is not."""
    found, exact = gradients_of_every_answer(Toy(["a", "b"], 1), Toy(["a", "b", "ab"], 2), longest=3)
    print(f"relative bias {(found - exact).norm() / exact.norm():.3f}")
    torch.testing.assert_close(found[0], exact[0], rtol=1e-4, atol=1e-6)
    assert not torch.allclose(found, exact, rtol=1e-2)


def test_chunks_sum_values_keep_gradients_and_survive_a_rejected_token():
    live, starts = torch.tensor([[1, 1, 1, 0, 1, 1, 0]]).bool(), torch.tensor([[1, 0, 1, 0, 1, 0, 0]]).bool()
    chunks, values = Chunks(live, starts), torch.tensor([[1.0, 2, 4, 0, 16, 32, 0]], requires_grad=True)
    totals = chunks.total(values)
    assert totals.tolist() == [[3, 3, 4, 0, 48, 48, 0]] and chunks.share(totals).sum() == 55
    assert torch.autograd.grad(totals.square().sum(), values)[0].tolist() == [[6, 6, 8, 0, 96, 96, 0]]
    assert chunks.firsts(torch.tensor([[0, 1, 0, 0, 1, 1, 0]]).bool()).nonzero()[:, 1].tolist() == [1, 4]
