"""The Triton kernels against plain float64 autograd on the whole logits."""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.interpreter import multiply_as_a_gpu_does
from tests.support import reference
from tests.support.heads import (
    DEVICES,
    KINDS,
    assert_as_exact_as_plain_fp32,
    assert_likeliest,
    assert_matches_naive,
    assert_within,
    layer,
    naive_scores,
)
from verl_opd.core import head_log_probs
from verl_opd.core.comparison import SUPPORTS, DivergenceChoice, SamplingSpec, TeacherStates, compare
from verl_opd.core.divergences import DIVERGENCES, named_divergence
from verl_opd.core.heads import kernel_choice, triton_passes
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import FullTeacher
from verl_opd.core.log_probs import ABSENT, NO_ID
from verl_opd.core.symbols import SharedVocabulary, top_symbols

# The interpreter's NumPy warns of what is computed in the lanes that are then thrown away.
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
# Strips of 2 rows or 1, tiles of 2 rows by 32 ids, and several blocks in each.
SMALL = triton_passes.Sizes(budget=1100, least_budget=0, tile_rows=2, forward_block=32, backward_block=32)


@pytest.fixture(autouse=True, params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setattr(kernel_choice, "_failure", lambda device: None)  # these tests must see a fault themselves
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(triton_passes, "SIZES", SMALL)


def fused(hidden, weight):
    return LinearHead(hidden, weight, "triton")


def assert_matches(*arguments, **options):
    assert_matches_naive(*arguments, kernel="triton", **options)


def test_a_literal_example():
    hidden, weight = torch.tensor([[1.0]]), torch.tensor([[1.0], [2.0], [5.0]]).log()
    scores = fused(hidden, weight).score(torch.tensor([[1, 1, NO_ID]]), topk=2, entropy=True)
    assert scores.log_probs[0].tolist() == pytest.approx([math.log(2 / 8), math.log(2 / 8), ABSENT])
    assert (scores.rest.item(), scores.entropy.item()) == pytest.approx((math.log(6 / 8), 0.900256), abs=1e-6)
    assert scores.top_ids.tolist() == [[2, 1]]


@pytest.mark.parametrize("seed", range(16))
def test_random_calls_match_float64(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sizes = replace(SMALL, budget=draw.choice([1100, 9000]), tile_rows=draw.randint(1, 4), backward_block=64)
    monkeypatch.setattr(triton_passes, "SIZES", sizes)
    positions, vocab_size = draw.choice([1, 3]), draw.choice([1, 2, 9, 64, 131])
    hidden, weight = layer(positions, vocab_size + draw.choice([0, 5]), draw.randint(1, 9))
    teacher = FullTeacher(
        *layer(positions, vocab_size, draw.randint(1, 9)),
        divergence=named_divergence(draw.choice(KINDS), draw.choice([0.0, 0.1, 0.5, 0.9, 1.0])),
        merged_ids=tuple(draw.choices(range(vocab_size), k=draw.randint(0, 3))),
    )
    assert_matches(
        hidden,
        weight,
        torch.randint(NO_ID, vocab_size, (positions, draw.choice([0, 1, 6, 150]))),
        temperature=draw.choice([0.6, 1.0, 2.0]),
        vocab_size=vocab_size,
        entropy=draw.random() < 0.6,
        topk=min(vocab_size, draw.choice([0, 1, 3, 9])),
        teacher=draw.choice([None, teacher, teacher]),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("spread", "bound"), [(3, 1e-5), (50, 1e-4)])
def test_full_divergences_match_float64(kind, spread, bound, small_tiles):
    teacher = FullTeacher(*layer(3, 43, 5, spread=spread), named_divergence(kind, 0.3), merged_ids=(0, 17, 42))
    ids, options = torch.tensor([[0, 5, 5]] * 3), {"temperature": 0.7, "entropy": True, "teacher": teacher}
    assert_matches(*layer(3, 43, spread=spread), ids, bound=bound, **options)


@pytest.mark.parametrize(("output", "kind"), [("entropy", None), ("divergence", "reverse_kl"), ("divergence", "jsd")])
def test_gradients_at_large_logits_are_as_exact_as_plain_fp32(output, kind):
    assert_as_exact_as_plain_fp32("triton", output, kind, positions=3)


@pytest.mark.parametrize("kind", ["mixed_kl", "jsd"])
@pytest.mark.parametrize("positions", [2, 3], ids=["one product", "a sum of products"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_inputs_give_fp32_values_and_gradients_within_one_eps(
    dtype, positions, kind, device, small_tiles, monkeypatch
):
    if device == "cpu":
        multiply_as_a_gpu_does(monkeypatch)
    teacher = FullTeacher(*layer(positions, 43, 5, dtype), DIVERGENCES[kind], merged_ids=(0, 2))
    options = {"entropy": True, "topk": 3, "teacher": teacher, "grad_bound": torch.finfo(dtype).eps}
    assert_matches(*layer(positions, 43, dtype=dtype), torch.randint(43, (positions, 5)), **options)


def test_inputs_may_differ_in_dtype_and_be_strided(small_tiles):
    hidden, weight = torch.randn(8, 3).T.requires_grad_(), layer(vocab=43, dtype=torch.bfloat16)[1]
    assert_matches(hidden, weight, torch.randint(43, (4, 3), dtype=torch.int32).T.long(), grad_bound=2**-7)


def test_a_real_vocabulary_matches_float64_at_the_real_sizes():
    sizes = {"positions": 1, "vocab": 151_936, "width": 16}
    (hidden, weight), ids = layer(**sizes), torch.randint(151_936, (1, 67))
    options = {"entropy": True, "topk": 66, "teacher": FullTeacher(*layer(**sizes), DIVERGENCES["mixed_kl"], (7, 9))}
    sides = fused(hidden, weight).score(ids, **options), naive_scores(hidden, weight, ids, **options)
    assert torch.equal(*(side.top_ids for side in sides))
    totals = [side.log_probs.mean() + side.rest + side.entropy + side.divergence for side in sides]
    assert_within(*totals, 1e-5)
    for pair in zip(*(torch.autograd.grad(total, (hidden, weight)) for total in totals), strict=True):
        assert_within(*pair, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_top_is_the_score_at_the_likeliest_ids(seed, small_tiles):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    vocab_size = draw.choice([1, 4, 64, 301, 301])
    hidden, weight = layer(3, vocab_size + 3)
    k = min(vocab_size, draw.choice([1, 2, 5, 40]))
    options = {"temperature": 0.6, "vocab_size": vocab_size, "entropy": True}
    also = torch.randint(NO_ID, vocab_size, (3, draw.choice([0, 1, 9])))
    scores = fused(hidden, weight).top(k, also, **options)

    assert torch.equal(scores.ids[:, k:], also)
    assert_likeliest(scores.ids[:, :k], hidden, weight, k, vocab_size)
    expected = naive_scores(hidden, weight, scores.ids, **options)
    for name in ("log_probs", "rest", "log_norm", "entropy"):
        assert_within(getattr(scores, name), getattr(expected, name), 1e-5)


ORDERS = {
    "rising": range(101),
    "falling": range(101, 0, -1),
    "all tied": [0] * 101,
    "tied within and between lanes": [each % 4 for each in range(101)],
    "the best in one lane": [each * (each % 32 == 3) for each in range(101)],
}


@pytest.mark.parametrize("logits", ORDERS.values(), ids=ORDERS)
def test_top_ids_do_not_depend_on_the_order_of_the_vocabulary(logits, small_tiles):
    hidden, weight = torch.ones(1, 1), torch.tensor(list(logits))[:, None] / 10
    assert_likeliest(fused(hidden, weight).top(30, torch.zeros(1, 0, dtype=torch.long)).ids, hidden, weight, 30)


def with_logit(value, ids):
    hidden, weight = layer(2, 70)
    with torch.no_grad():
        hidden[:, 0], weight[:, 0], weight[ids, 0] = 1, 0, value
    return hidden, weight


@pytest.mark.parametrize("kind", KINDS)
def test_a_logit_of_minus_infinity_counts_as_an_id_that_is_not_there(kind, small_tiles):
    """The hidden states' gradient is left out: any product makes 0 × -inf of it."""
    gone, there = [*range(33), 69], list(range(33, 69))
    (hidden, weight), (their_hidden, their_weight) = with_logit(-math.inf, gone), with_logit(-math.inf, gone)
    ids, function = torch.tensor([[40, 69]] * 2), DIVERGENCES[kind]
    ours = fused(hidden, weight).score(
        ids, entropy=True, topk=38, teacher=FullTeacher(their_hidden, their_weight, function)
    )
    teacher = FullTeacher(their_hidden, their_weight[there], function)
    exact = naive_scores(hidden, weight[there], ids[:, :1] - 33, entropy=True, topk=36, teacher=teacher)

    assert (ours.log_probs[:, 1] == -math.inf).all()
    assert torch.equal(ours.top_ids[:, :36], exact.top_ids + 33) and set(ours.top_ids[0, 36:].tolist()) < set(gone)
    totals = [side.log_probs[:, 0] + side.rest + side.entropy + side.divergence for side in (ours, exact)]
    assert_within(*totals, 1e-5)
    assert_within(*(torch.autograd.grad(total.sum(), weight)[0] for total in totals), 1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("kind", ["mixed_kl", "jsd"])
def test_a_broken_logit_shows_in_every_result_and_gradient(kind, value, small_tiles):
    hidden, weight = with_logit(value, [50])
    teacher = FullTeacher(*layer(2, 70), DIVERGENCES[kind])
    scores = fused(hidden, weight).score(torch.tensor([[3], [4]]), entropy=True, topk=2, teacher=teacher)
    for values in (scores.log_probs, scores.entropy, scores.divergence):
        assert values.isnan().all() and torch.autograd.grad(values.sum(), weight, retain_graph=True)[0].isnan().any()
    assert scores.top_ids[:, 0].tolist() == [50, 50]


def test_an_id_past_the_vocabulary_gives_nan_where_nothing_may_wait_and_an_error_elsewhere():
    (hidden, weight), ids = layer(2, 70), torch.tensor([[69], [10**9]])
    assert fused(hidden, weight).score(ids).log_probs.isnan().tolist() == [[False], [True]]
    with pytest.raises(ValueError, match="between 0 and 69, but one is 1000000000"):
        head_log_probs(hidden, weight, ids, kernel="triton")


@pytest.mark.parametrize("gap", [30.0, 300.0])
def test_rest_is_exact_when_the_ids_hold_nearly_all_the_mass(gap, small_tiles):
    (hidden, weight), ids = with_logit(gap, [40]), torch.full((2, 2), 40)
    expected = naive_scores(hidden, weight, ids).rest
    assert_within(fused(hidden, weight).top(1, ids[:, :0]).rest, expected, 1e-6)
    rests = fused(hidden, weight).score(ids).rest, expected
    assert_within(*(torch.autograd.grad(rest.sum(), weight)[0] for rest in rests), 1e-5)


def test_no_live_token_still_gives_both_gradients():
    (hidden, weight), ids = layer(0), torch.zeros(0, 3, dtype=torch.long)
    assert_matches(
        hidden, weight, ids, entropy=True, topk=2, teacher=FullTeacher(*layer(0), DIVERGENCES["jsd"], (1, 2))
    )
    assert fused(hidden, weight).top(2, ids).log_probs.shape == (0, 5)


def test_backward_reads_the_weight_that_fsdp_refilled():
    (hidden, weight), ids = layer(2), torch.randint(101, (2, 3))
    ours, exact = head_log_probs(hidden, weight, ids, kernel="triton"), naive_scores(hidden, weight, ids).log_probs
    values = weight.detach().clone()
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(values.nbytes)
    weight.data.copy_(values)
    assert_within(*(torch.autograd.grad(side.sum(), hidden)[0] for side in (ours, exact)), 1e-5)


@pytest.mark.parametrize("support", SUPPORTS)
def test_a_users_own_divergence_on_each_support(support):
    (hidden, weight), theirs, sampled, stops = layer(3, 23), layer(3, 26, 5), torch.tensor([1, 7, 19]), (1, 4)
    vocabulary = SharedVocabulary(20, stops, merge_stops=True, temperature=0.8)
    teacher = top_symbols(fused(*theirs), 5, sampled, vocabulary)
    choice = DivergenceChoice(lambda q, p: (q.exp() * (q - p)).sum(-1), support)
    states = TeacherStates(*theirs, kernel="triton")
    ours = compare(fused(hidden, weight), sampled, teacher, SamplingSpec(0.8, 23), vocabulary, choice, states)
    q, p = (reference.symbol_probs(h.double() @ w.double().T, 0.8, stops, 20) for h, w in ((hidden, weight), theirs))
    sides = ours["divergence"], reference.divergence(q, p.detach(), "reverse_kl", support=support, topk=5)
    assert_within(*sides, 1e-5)
    assert_within(*(torch.autograd.grad(side.sum(), weight)[0] for side in sides), 1e-5)


def test_rows_that_lie_beyond_32_bit_offsets(device, tmp_path, monkeypatch):
    """No strip is this long, but a kernel must not count on that."""
    stride, used = 2**30, set()
    if device == "cpu":  # a sparse file, of which three pages are touched
        memory = torch.from_file(str(tmp_path / "rows"), shared=True, size=3 * stride, dtype=torch.float32)
    else:
        memory = torch.empty(3 * stride)
    free = (memory.as_strided((3, 4096), (stride, 1), start) for start in range(0, stride, 4096))
    launch = triton_passes._launch

    def far_apart(kernel, logits, *arguments, **options):
        used.add(kernel)
        launch(kernel, logits, *arguments, **options)
        assert logits.stride(0) == stride

    monkeypatch.setattr(triton_passes, "_padded", lambda buffer, rows, columns, _: next(free)[:, : columns.stop])
    monkeypatch.setattr(triton_passes, "_launch", far_apart)
    teacher = FullTeacher(*layer(3), DIVERGENCES["mixed_kl"])
    assert_matches(*layer(3), torch.randint(101, (3, 2)), topk=2, teacher=teacher)
    assert len(used) == 4
