"""The logit-free head against plain float64 autograd on the whole logits."""

import math
import random
from dataclasses import replace

import pytest
import torch

from verl_opd.core import head_log_probs
from verl_opd.core.divergences import DIVERGENCES, jsd, named_divergence
from verl_opd.core.heads import tiles
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.heads.tiles import TileShape, TileSizes
from verl_opd.core.log_probs import ABSENT, NO_ID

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
        value = teacher.divergence(*sides)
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
        divergence=named_divergence(draw.choice(KINDS), draw.choice([0.0, 0.1, 0.5, 0.9, 1.0])),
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
    teacher = FullTeacher(*layer(width=5), named_divergence(kind, reverse_weight), merged_ids)
    assert_matches_naive(*layer(), torch.randint(101, (11, 3)), temperature=0.7, entropy=True, topk=3, teacher=teacher)


def test_a_new_divergence_needs_only_its_function(small_tiles):
    def hellinger(student, teacher):
        return ((student / 2).exp() - (teacher / 2).exp()).square().sum(dim=-1) / 2

    teacher = FullTeacher(*layer(vocab=97, width=5), hellinger, merged_ids=(96, 0, 1))
    ids = torch.randint(97, (11, 3))
    assert_matches_naive(*layer(), ids, temperature=0.7, vocab_size=97, entropy=True, teacher=teacher)
    assert_matches_naive(*layer(0), ids[:0], vocab_size=97, teacher=replace(teacher, hidden=teacher.hidden[:0]))


@pytest.mark.parametrize("seed", range(30))
def test_top_is_the_score_at_the_likeliest_ids(seed, use_tiles):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = TileShape(draw.randint(2, 9), draw.randint(7, 90))
    use_tiles(TileSizes(shape, shape, strip_rows=1))
    positions, vocab_size = draw.choice([0, 1, 11, 11]), draw.choice([1, 4, 64, 301])
    hidden, weight = layer(positions, vocab_size + 3)
    k, options = min(vocab_size, draw.choice([0, 1, 2, 5, 64])), {"temperature": 0.6, "vocab_size": vocab_size}
    also = torch.randint(NO_ID, vocab_size, (positions, draw.choice([0, 1, 9])))
    scores = LinearHead(hidden, weight).top(k, also, **options)

    assert torch.equal(scores.ids[:, k:], also)
    assert_likeliest(scores.ids[:, :k], hidden, weight, k, vocab_size)
    expected = naive_scores(hidden, weight, scores.ids, **options)
    assert_within(scores.log_probs, expected.log_probs, 1e-6)
    assert_within(scores.rest, expected.rest, 1e-6)
    assert not scores.log_probs.requires_grad


@pytest.mark.parametrize("logits", [range(301), range(301, 0, -1), [0] * 301], ids=["rising", "falling", "tied"])
def test_top_ids_do_not_depend_on_the_order_of_the_vocabulary(logits, small_tiles):
    hidden, weight = torch.ones(2, 1), torch.tensor(list(logits))[:, None] / 10
    head, no_ids = LinearHead(hidden, weight), torch.zeros(2, 0, dtype=torch.int64)
    assert_likeliest(head.top(3, no_ids).ids, hidden, weight, 3)
    assert_likeliest(head.score(no_ids, topk=3).top_ids, hidden, weight, 3)


@pytest.mark.parametrize("gap", [30.0, 300.0])
def test_rest_is_exact_when_the_ids_hold_nearly_all_the_mass(gap, small_tiles):
    hidden, weight = layer()
    with torch.no_grad():
        hidden[:, 0], weight[:, 0], weight[40, 0] = 1, 0, gap
    head, ids = LinearHead(hidden, weight), torch.full((11, 2), 40)
    expected = naive_scores(hidden, weight, ids).rest
    assert (expected < 20 - gap).all()
    assert_within(head.top(1, ids[:, :0]).rest, expected, 1e-6)
    grads = (torch.autograd.grad(rest.sum(), weight)[0] for rest in (head.score(ids).rest, expected))
    assert_within(*grads, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_models_far_apart_neither_overflow_nor_underflow(kind, small_tiles):
    teacher = FullTeacher(*layer(spread=50), DIVERGENCES[kind])
    assert_matches_naive(*layer(spread=50), torch.randint(101, (11, 3)), bound=1e-4, entropy=True, teacher=teacher)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_does_not_diverge_from_itself(kind, small_tiles):
    hidden, weight = layer()
    teacher = FullTeacher(hidden, weight, DIVERGENCES[kind], merged_ids=(3, 50))
    value = LinearHead(hidden, weight).score(torch.randint(101, (11, 3)), teacher=teacher).divergence
    for tensor in (value, *torch.autograd.grad(value.sum(), (hidden, weight))):
        assert tensor.abs().max() < 1e-5


@pytest.mark.parametrize("kind", ["mixed_kl", "jsd"])
def test_a_real_vocabulary_matches_float64_at_the_real_tile_sizes(kind):
    sizes = {"positions": 6, "vocab": 151_936, "width": 16}
    teacher = FullTeacher(*layer(**sizes), DIVERGENCES[kind], merged_ids=(151_643, 151_645))
    assert_matches_naive(*layer(**sizes), torch.randint(151_936, (6, 67)), entropy=True, topk=66, teacher=teacher)


@pytest.fixture(params=["as the device does", "without upcasting"])
def products(request, device, monkeypatch):
    """Also takes a GPU's route, 16-bit operands and an fp32 result, with a stand-in for the product on a CPU."""
    if request.param == "as the device does" or device == "cuda":
        return
    mm = torch.mm

    def widening_mm(left, right, *, out_dtype, out=None):
        assert left.dtype == right.dtype != out_dtype
        return mm(left.to(out_dtype), right.to(out_dtype), out=out)

    monkeypatch.setattr(tiles, "_widens_in_products", lambda hidden, weight: True)
    monkeypatch.setattr(torch, "mm", widening_mm)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_give_fp32_values_and_gradients_within_one_eps(dtype, kind, products, small_tiles):
    """eps is 2^-7 for bf16. Logits rounded to bf16 would put the values out by a thousand times their bound."""
    teacher = FullTeacher(*layer(70, width=5, dtype=dtype), DIVERGENCES[kind], merged_ids=(0, 2))
    options = {"entropy": True, "topk": 3, "teacher": teacher, "grad_bound": torch.finfo(dtype).eps}
    assert_matches_naive(*layer(70, dtype=dtype), torch.randint(101, (70, 5)), **options)


def test_inputs_may_differ_in_dtype_and_be_strided(small_tiles):
    hidden = torch.randn(8, 11).T.requires_grad_()
    teacher = FullTeacher(*layer(dtype=torch.float16), jsd)
    weight, ids = layer(dtype=torch.bfloat16)[1], torch.randint(101, (3, 11)).T
    assert_matches_naive(hidden, weight, ids, grad_bound=2**-7, entropy=True, teacher=teacher)
    assert_within(LinearHead(hidden, weight).top(2, ids).log_probs[:, 2:], head_log_probs(hidden, weight, ids), 1e-6)


def test_rows_selects_positions():
    (hidden, weight), ids, index = layer(), torch.randint(101, (3, 4)), torch.tensor([7, 0, 7])
    ours = LinearHead(hidden, weight).rows(index).score(ids).log_probs
    exact = naive_log_probs(hidden, weight, 1.0)[index].gather(1, ids)
    assert_within(ours, exact, 1e-5)
    assert_within(*(torch.autograd.grad(side.sum(), hidden)[0] for side in (ours, exact)), 1e-5)


def test_head_log_probs_passes_gradcheck():
    ids = torch.randint(7, (3, 9), dtype=torch.int32)
    inputs = layer(3, 7, 2, torch.float64)
    assert torch.autograd.gradcheck(lambda hidden, weight: head_log_probs(hidden, weight, ids, temperature=0.5), inputs)
