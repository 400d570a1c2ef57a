"""The logit-free head against plain float64 autograd on the whole logits."""

import math
import random
from dataclasses import replace

import pytest
import torch

from verl_opd.core import divergence, head_log_probs, tiles
from verl_opd.core.divergences import DIVERGENCES
from verl_opd.core.head import FullTeacher, Scores
from verl_opd.core.linear_head import LinearHead
from verl_opd.core.log_probs import ABSENT, NO_ID
from verl_opd.core.tiles import TileShape, TileSizes

KINDS = ("reverse_kl", "forward_kl", "mixed_kl", "jsd")
DIFFERENTIABLE = ("log_probs", "rest", "entropy", "divergence")
needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def use_tiles(monkeypatch):
    def use(sizes):
        monkeypatch.setattr(tiles, "_CPU_SIZES", sizes)
        monkeypatch.setattr(tiles, "_ACCELERATOR_SIZES", sizes)

    return use


@pytest.fixture
def small_tiles(use_tiles):
    """Several tiles each way, with ragged edges, at sizes that take no time."""
    use_tiles(TileSizes(plain=TileShape(4, 16), ranking=TileShape(5, 48), strip_rows=3))


def layer(positions=11, vocab=101, width=8, dtype=torch.float32, spread=3.0):
    """Hidden states and a weight whose logits have a standard deviation of `spread`."""
    hidden, weight = torch.randn(positions, width), torch.randn(vocab, width) * spread / math.sqrt(width)
    return hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_()


def naive_log_probs(hidden, weight, temperature, vocab_size=None):
    return (hidden.double() @ weight.double()[:vocab_size].T / temperature).log_softmax(dim=1)


def merge(log_probs, merged_ids):
    if not merged_ids:
        return log_probs
    merged = torch.isin(torch.arange(log_probs.shape[1]), torch.tensor(merged_ids))
    return torch.cat([log_probs[:, ~merged], log_probs[:, merged].logsumexp(dim=1, keepdim=True)], dim=1)


def naive_scores(hidden, weight, ids, *, temperature=1.0, vocab_size=None, entropy=False, topk=0, teacher=None):
    full = naive_log_probs(hidden, weight, temperature, vocab_size)
    named = torch.zeros(len(full), full.shape[1] + 1, dtype=torch.bool).scatter(1, ids + 1, True)[:, 1:]
    value = None
    if teacher is not None:
        theirs = naive_log_probs(teacher.hidden, teacher.weight, temperature)
        sides = (merge(side, teacher.merged_ids) for side in (full, theirs))
        value = divergence(*sides, kind=teacher.kind, tail="renormalize", reverse_weight=teacher.reverse_weight)
    return Scores(
        ids=ids,
        log_probs=full.gather(1, ids.clamp(min=0)).masked_fill(ids == NO_ID, ABSENT),
        rest=full.masked_fill(named, -1e9).logsumexp(dim=1).masked_fill(named.all(dim=1), ABSENT),
        entropy=-(full.exp() * full).sum(dim=1) if entropy else None,
        top_ids=full.topk(topk).indices if topk else None,
        divergence=value,
    )


def assert_within(actual, expected, bound):
    """The largest error is within `bound` of the largest true magnitude, or of 1 if that is smaller."""
    assert actual.shape == expected.shape
    magnitudes = expected.detach().abs().masked_fill(expected == ABSENT, 0)
    magnitude = max(1.0, magnitudes.max().item()) if expected.numel() else 1.0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=bound * magnitude)


def assert_matches_naive(hidden, weight, ids, *, bound=1e-5, grad_bound=None, **options):
    """Every output's value; both gradients of each output alone, and of all together."""
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    actual, expected = LinearHead(hidden, weight).score(ids, **options), naive_scores(*exact_inputs, ids, **options)
    names = [name for name in DIFFERENTIABLE if getattr(expected, name) is not None]
    assert names == [name for name in DIFFERENTIABLE if getattr(actual, name) is not None]
    upstream = {name: torch.randn(getattr(actual, name).shape) for name in names}
    for name in names:
        assert getattr(actual, name).dtype == torch.promote_types(hidden.dtype, torch.float32)
        assert_within(getattr(actual, name), getattr(expected, name), bound)
    for used in [*([name] for name in names), names]:
        ours, exact = (
            torch.autograd.grad(sum((getattr(scores, n) * upstream[n]).sum() for n in used), inputs, retain_graph=True)
            for scores, inputs in ((actual, (hidden, weight)), (expected, exact_inputs))
        )
        for grad, exact_grad in zip(ours, exact, strict=True):
            assert_within(grad, exact_grad, grad_bound or bound)
    if expected.top_ids is None:
        assert actual.top_ids is None
    else:
        assert_likeliest(actual.top_ids, hidden, weight, options["topk"], options.get("vocab_size"))


def assert_likeliest(ids, hidden, weight, k, vocab_size=None):
    """By value, since rounding may swap near ties."""
    full = naive_log_probs(hidden, weight, 1.0, vocab_size)
    assert_within(full.gather(1, ids), full.topk(k).values, 1e-6)
    assert (ids.sort(dim=1).values.diff(dim=1) > 0).all()


def test_a_literal_example():
    hidden, weight = torch.tensor([[1.0]]), torch.tensor([[1.0], [2.0], [5.0]]).log()
    scores = LinearHead(hidden, weight).score(torch.tensor([[1, 1, NO_ID]]), topk=2)
    assert scores.log_probs[0].tolist() == pytest.approx([math.log(2 / 8), math.log(2 / 8), ABSENT])
    assert scores.rest.item() == pytest.approx(math.log(6 / 8))
    assert scores.top_ids.tolist() == [[2, 1]]


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_match_float64(seed, use_tiles):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [TileShape(draw.randint(2, 9), draw.randint(7, 70)) for _ in range(2)]
    use_tiles(TileSizes(*shapes, strip_rows=draw.randint(1, 9)))
    positions, vocab_size = draw.choice([0, 1, 7, 12]), draw.choice([1, 2, 9, 64, 131])
    dtype, bound = draw.choice([(torch.float32, 1e-5), (torch.float64, 1e-12)])
    hidden, weight = layer(positions, vocab_size + draw.choice([0, 5]), draw.randint(1, 9), dtype)
    teacher = FullTeacher(
        *layer(positions, vocab_size, draw.randint(1, 9), dtype),
        kind=draw.choice(KINDS),
        reverse_weight=draw.choice([0.0, 0.1, 0.5, 0.9, 1.0]),
        merged_ids=tuple(draw.choices(range(vocab_size), k=draw.randint(0, 3))),
    )
    assert_matches_naive(
        hidden,
        weight,
        torch.randint(NO_ID, vocab_size, (positions, draw.choice([0, 1, 6, 20]))),
        bound=bound,
        temperature=draw.choice([0.6, 1.0, 2.0]),
        vocab_size=vocab_size,
        entropy=draw.random() < 0.6,
        topk=min(vocab_size, draw.choice([0, 1, 3, 200])),
        teacher=draw.choice([None, teacher, teacher]),
    )


@pytest.mark.parametrize("merged_ids", [(), (0, 17, 100)])
@pytest.mark.parametrize("reverse_weight", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("kind", KINDS)
def test_full_divergences_match_float64(kind, reverse_weight, merged_ids, small_tiles):
    teacher = FullTeacher(*layer(width=5), kind, reverse_weight, merged_ids)
    assert_matches_naive(*layer(), torch.randint(101, (11, 3)), temperature=0.7, entropy=True, topk=3, teacher=teacher)


def test_a_new_divergence_needs_only_its_function(monkeypatch, small_tiles):
    def hellinger(student, teacher, reverse_weight):
        return ((student / 2).exp() - (teacher / 2).exp()).square().sum(dim=-1) / 2

    monkeypatch.setitem(DIVERGENCES, "hellinger", hellinger)
    teacher = FullTeacher(*layer(vocab=97, width=5), "hellinger", merged_ids=(96, 0, 1))
    ids = torch.randint(97, (11, 3))
    assert_matches_naive(*layer(), ids, temperature=0.7, vocab_size=97, entropy=True, teacher=teacher)
    assert_matches_naive(*layer(0), ids[:0], vocab_size=97, teacher=replace(teacher, hidden=teacher.hidden[:0]))
