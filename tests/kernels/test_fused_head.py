"""Hopper's fused kernels against plain float64 autograd on the whole logits."""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.interpreter import multiply_as_a_gpu_does
from tests.support.heads import DEVICES, assert_matches_naive, assert_within, layer, naive_scores
from verl_opd.core.heads import kernel_choice, kernel_trial, triton_fused_kernels, triton_fused_passes, triton_passes
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.log_probs import ABSENT, NO_ID

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
EPS = torch.finfo(torch.bfloat16).eps
PRODUCTS = {triton_fused_kernels.summarize_blocks, triton_fused_kernels.differentiate_blocks}


@pytest.fixture(autouse=True, params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        multiply_as_a_gpu_does(monkeypatch)
        monkeypatch.setattr(triton_fused_passes, "_hopper_processors", lambda device: 2)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("not a Hopper GPU")
    monkeypatch.setattr(kernel_choice, "_failure", lambda device: None)
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def launched(monkeypatch):
    kernels, launch = set(), triton_fused_passes._launch

    def noted(kernel, *arguments, **options):
        kernels.add(kernel)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(triton_fused_passes, "_launch", noted)
    return kernels


def score(hidden, weight, ids, **options):
    return LinearHead(hidden, weight, "triton").score(ids, **options)


def assert_one_gradient_matches(hidden, weight, ids, **options):
    """Of all outputs together, where `assert_matches_naive` would take the interpreter too long."""
    exact = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    sides = score(hidden, weight, ids, entropy=True, **options), naive_scores(*exact, ids, entropy=True, **options)
    ours, theirs = (torch.column_stack([side.log_probs, side.rest, side.entropy]) for side in sides)
    assert_within(ours, theirs, 1e-5)
    upstream = torch.randn(ours.shape)
    grads = torch.autograd.grad(ours, (hidden, weight), upstream), torch.autograd.grad(theirs, exact, upstream.double())
    for pair in zip(*grads, strict=True):
        assert_within(*pair, torch.finfo(hidden.dtype).eps)
    return ours, *grads[0]


@pytest.mark.parametrize("seed", range(10))
def test_random_calls_match_float64(seed, launched):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype, vocab_size = draw.choice([torch.bfloat16, torch.float16]), draw.choice([1, 31, 32, 256, 257, 600])
    hidden, weight = layer(
        positions := draw.choice([1, 3]), vocab_size + draw.choice([0, 5]), 16 * draw.randint(1, 9), dtype
    )
    ids = torch.randint(NO_ID, vocab_size, (positions, draw.choice([0, 1, 9, 20])))
    options = {"temperature": draw.choice([0.6, 1.0, 2.0]), "vocab_size": vocab_size, "entropy": True}
    assert_matches_naive(hidden, weight, ids, kernel="triton", grad_bound=torch.finfo(dtype).eps, **options)
    assert launched >= PRODUCTS


@pytest.mark.parametrize(
    ("positions", "vocab", "width", "count"),
    [(131, 300, 16, 1), (1, 33_000, 16, 3), (2, 300, 528, 140)],
    ids=["strips and tiles", "many blocks", "wide, with many ids"],
)
def test_each_loop_takes_several_turns(positions, vocab, width, count, monkeypatch):
    if positions > 128:
        monkeypatch.setattr(triton_passes, "SIZES", triton_passes.Sizes(0, 0, tile_rows=129, backward_block=256))
    assert_one_gradient_matches(
        *layer(positions, vocab, width, torch.bfloat16), torch.randint(vocab, (positions, count))
    )


@pytest.mark.parametrize("budget", [None, 40 << 20])
def test_a_real_size_matches_float64_and_repeats_itself(device, budget, launched, monkeypatch):
    if device == "cpu":
        pytest.skip("too large for the interpreter")
    if budget:
        monkeypatch.setattr(triton_passes, "SIZES", replace(triton_passes.SIZES, budget=budget, least_budget=0))
    hidden, weight = layer(2200, 151_936, 2048, torch.bfloat16)  # more rows than one band
    ids = torch.cat([(hidden @ weight[:151_669].T).topk(64).indices, torch.randint(151_669, (2200, 3))], dim=1)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(assert_one_gradient_matches(hidden, weight, ids, temperature=0.7, vocab_size=151_669))
    assert all(map(torch.equal, *results)) and launched >= PRODUCTS


def with_logit(value, ids):
    hidden, weight = layer(2, 300, 16, torch.bfloat16)
    with torch.no_grad():
        hidden[:, 0], weight[:, 0], weight[ids, 0] = 1, 0, value
    return hidden, weight


@pytest.mark.parametrize("gap", [30.0, 300.0])
def test_rest_is_exact_when_the_ids_hold_nearly_all_the_mass(gap):
    ours, *_ = assert_one_gradient_matches(*with_logit(gap, [31]), torch.full((2, 2), 31))
    assert (ours[:, 2] < 20 - gap).all()


def test_ids_that_cover_the_vocabulary_leave_no_rest():
    ours, *_ = assert_one_gradient_matches(*layer(2, 5, 16, torch.bfloat16), torch.arange(5).expand(2, 5))
    assert (ours[:, 5] == ABSENT).all()


def test_a_logit_of_minus_infinity_counts_as_an_id_that_is_not_there():
    """A whole block of them, and one that is picked."""
    (hidden, weight), ids = with_logit(-math.inf, list(range(260))), torch.tensor([[270, 3]] * 2)
    ours = score(hidden, weight, ids, entropy=True)
    exact = naive_scores(hidden, weight[260:], ids[:, :1] - 260, entropy=True)
    assert (ours.log_probs[:, 1] == -math.inf).all()
    totals = [side.log_probs[:, 0] + side.rest + side.entropy for side in (ours, exact)]
    assert_within(*totals, 1e-5)
    assert_within(*(torch.autograd.grad(total.sum(), weight)[0] for total in totals), EPS)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_logit_shows_in_every_result_and_gradient(value):
    hidden, weight = with_logit(value, [280])
    scores = score(hidden, weight, torch.tensor([[3], [4]]), entropy=True)
    for values in (scores.log_probs, scores.entropy):
        assert values.isnan().all() and torch.autograd.grad(values.sum(), weight, retain_graph=True)[0].isnan().any()


def test_an_id_past_the_vocabulary_gives_nan():
    scores = score(*layer(2, 70, 16, torch.bfloat16), torch.tensor([[69], [10**9]]))
    assert scores.log_probs.isnan().tolist() == [[False], [True]]


LAYOUTS = {
    "an odd width": lambda hidden, weight: (hidden[:, :12].clone(), weight[:, :12].clone()),
    "strided": lambda hidden, weight: (hidden.T.contiguous().T, weight),
    "as in FSDP1's flat parameter": lambda hidden, weight: (hidden, weight.flatten()[1:-15].view(-1, 16)),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layers_that_descriptors_cannot_read_take_the_other_kernels(layout, launched):
    assert_one_gradient_matches(*layout(*layer(2, 70, 16, torch.bfloat16)), torch.tensor([[3], [4]]))
    assert not launched


def test_a_ranking_forward_pass_goes_with_a_fused_backward(launched):
    assert_one_gradient_matches(*layer(2, 70, 16, torch.bfloat16), torch.tensor([[3], [4]]), topk=2)
    assert launched & PRODUCTS == {triton_fused_kernels.differentiate_blocks}


@pytest.mark.parametrize("skipped", [None, "place"])
def test_the_check_at_start_up_tries_them(skipped, device, launched, monkeypatch):
    launch, kernel = triton_fused_passes._launch, skipped and getattr(triton_fused_kernels, skipped)
    monkeypatch.setattr(
        triton_fused_passes, "_launch", lambda *given, **more: given[0] is kernel or launch(*given, **more)
    )
    monkeypatch.setattr(kernel_trial, "_DTYPES", [torch.bfloat16])
    monkeypatch.setattr(kernel_trial, "_CASES", kernel_trial._CASES[:1])
    found = kernel_trial.differences(triton_passes, torch.device(device), kernel_trial.Size(2, 300))
    assert all(each.is_tolerable for each in found) == (not skipped) and launched >= PRODUCTS
