"""The logit-free head against plain float64 autograd on the whole logits."""

import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.heads import (
    DEVICES,
    KINDS,
    assert_as_exact_as_plain_fp32,
    assert_likeliest,
    assert_matches_naive,
    assert_within,
    layer,
    multiply_without_upcasting,
    naive_log_probs,
    naive_scores,
)
from verl_opd.core import head_log_probs
from verl_opd.core.divergences import DIVERGENCES, jsd, named_divergence
from verl_opd.core.heads import linear, tiles
from verl_opd.core.heads.protocol import FullTeacher
from verl_opd.core.heads.tiles import TileShape, TileSizes
from verl_opd.core.log_probs import ABSENT, NO_ID

# On a GPU, `auto` would take Triton, whose tests are in tests/kernels.
LinearHead = partial(linear.LinearHead, kernel="torch")


@pytest.fixture(autouse=True, params=DEVICES)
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


@pytest.mark.parametrize("kind", [None, *KINDS])
@pytest.mark.parametrize(("positions", "width"), [(4, 8), (11, 3), (11, 8)])
def test_logits_that_waited_in_the_gradients_memory_give_the_same(kind, positions, width, small_tiles):
    teacher = kind and FullTeacher(*layer(positions, 97, 5), DIVERGENCES[kind], merged_ids=(0, 17))
    options = {"temperature": 0.7, "vocab_size": 97, "entropy": True, "teacher": teacher}
    assert_matches_naive(*layer(positions, width=width), torch.randint(97, (positions, 3)), **options)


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


@pytest.mark.parametrize(("output", "kind"), [("entropy", None), ("divergence", "reverse_kl"), ("divergence", "jsd")])
def test_gradients_at_large_logits_are_as_exact_as_plain_fp32(output, kind, small_tiles):
    assert_as_exact_as_plain_fp32("torch", output, kind, positions=11)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_does_not_diverge_from_itself(kind, small_tiles):
    hidden, weight = layer()
    teacher = FullTeacher(hidden, weight, DIVERGENCES[kind], merged_ids=(3, 50))
    value = LinearHead(hidden, weight).score(torch.randint(101, (11, 3)), teacher=teacher).divergence
    for tensor in (value, *torch.autograd.grad(value.sum(), (hidden, weight))):
        assert tensor.abs().max() < 1e-5


@pytest.mark.parametrize(("kind", "positions", "threads"), [("mixed_kl", 6, 2), ("jsd", 6, 1), ("mixed_kl", 1, 1)])
def test_a_real_vocabulary_matches_float64_at_the_real_tile_sizes(kind, positions, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    sizes = {"positions": positions, "vocab": 151_936, "width": 16}
    teacher = FullTeacher(*layer(**sizes), DIVERGENCES[kind], merged_ids=(151_643, 151_645))
    assert_matches_naive(
        *layer(**sizes), torch.randint(151_936, (positions, 67)), entropy=True, topk=66, teacher=teacher
    )


@pytest.fixture(params=["as the device does", "without upcasting"])
def products(request, device, monkeypatch):
    """Also takes a GPU's route, 16-bit operands and an fp32 result, with a stand-in for the product on a CPU."""
    if request.param == "without upcasting" and device == "cpu":
        multiply_without_upcasting(monkeypatch)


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
