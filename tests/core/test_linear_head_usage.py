"""The logit-free head as a trainer uses it: its memory, the work it skips, FSDP, autocast, and bad input."""

from functools import partial

import pytest
import torch

from tests.support.heads import DEVICES
from tests.support.recorder import Recorder
from verl_opd.core import head_log_probs
from verl_opd.core.divergences import jsd, mixed_kl, reverse_kl
from verl_opd.core.heads import linear
from verl_opd.core.heads.protocol import FullTeacher

MIB = 2**20
# One divergence for each route through the head.
ROUTES = {"mixed_kl": mixed_kl, "jsd": jsd, "by_autograd": lambda student, teacher: jsd(student, teacher)}
QWEN_VOCAB = 151_936
# On a GPU, `auto` would take Triton, whose tests are in tests/kernels.
LinearHead = partial(linear.LinearHead, kernel="torch")


@pytest.fixture(autouse=True, params=DEVICES)
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=ROUTES.values(), ids=ROUTES)
def kind(request):
    return request.param


def layer(positions=9, vocab=50, width=4, dtype=torch.float32):
    return tuple(torch.randn(rows, width, dtype=dtype, requires_grad=True) for rows in (positions, vocab))


def outputs_of(hidden, weight, ids, teacher):
    scores = LinearHead(hidden, weight).score(ids, entropy=True, topk=3, teacher=teacher)
    return scores.log_probs, scores.rest, scores.entropy, scores.divergence


def gradients(outputs, inputs):
    return torch.autograd.grad(sum(output.sum() for output in outputs), inputs, retain_graph=True)


def extra_mib(positions, vocab, kind, width=2, dtype=torch.float32):
    """The peak of a training call, above its inputs and the weight's gradient."""
    hidden, weight = layer(positions, vocab, width, dtype)
    teacher = FullTeacher(hidden, weight, kind) if kind else None
    ids = torch.randint(vocab, (positions, 67))
    with Recorder() as recorder:
        scores = LinearHead(hidden, weight).score(ids, entropy=True, topk=66, teacher=teacher)
        (scores.divergence if kind else scores.log_probs).sum().backward()
    return (recorder.peak - weight.nbytes) / MIB


def test_the_recorder_sees_memory_come_and_go():
    with Recorder() as recorder:
        for _ in range(3):
            torch.zeros(MIB).view(2, -1).add_(1)
    assert (recorder.peak, recorder.live) == (4 * MIB, 0)


@pytest.mark.parametrize("kind", [None, reverse_kl, jsd])
def test_memory_at_a_real_vocabulary(kind, device):
    """These 320 positions are more than a block, and one copy of their logits would take 185 MiB."""
    assert extra_mib(320, QWEN_VOCAB, kind) < (96 if device == "cpu" else 400)


@pytest.mark.parametrize("kind", [None, reverse_kl, jsd])
def test_memory_grows_by_a_few_numbers_a_position(kind):
    """At this rate, 10,240 positions take 80 MiB. One copy of the logits would grow four times as fast."""
    short, long = (extra_mib(positions, 8192, kind) for positions in (2048, 4096))
    assert (long - short) * MIB / 2048 < 8192


def test_a_16_bit_weight_and_its_gradient_are_never_whole_in_fp32():
    assert extra_mib(4, QWEN_VOCAB, reverse_kl, width=64, dtype=torch.bfloat16) < QWEN_VOCAB * 64 * 4 / MIB / 2


def test_little_is_kept_between_forward_and_backward(kind):
    hidden, weight = layer(vocab=20_000)
    ids, teacher = torch.randint(50, (9, 3)), FullTeacher(*layer(vocab=20_000), kind)
    with Recorder() as recorder:
        outputs = outputs_of(hidden, weight, ids, teacher)
    assert outputs[0].requires_grad
    assert recorder.live < 4096


def test_backward_reads_the_weight_that_fsdp_refilled(kind):
    (hidden, weight), ids, teacher = layer(), torch.randint(50, (9, 3)), FullTeacher(*layer(), kind)
    expected = gradients(outputs_of(hidden, weight, ids, teacher), (hidden, weight))
    outputs, values = outputs_of(hidden, weight, ids, teacher), weight.detach().clone()
    weight.data.fill_(torch.nan)
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(values.nbytes)
    weight.data.copy_(values)
    torch.testing.assert_close(gradients(outputs, (hidden, weight)), expected)


def test_no_positions_still_give_both_gradients(kind):
    hidden, weight = layer(0)
    for output in outputs_of(hidden, weight, torch.randint(50, (0, 3)), FullTeacher(*layer(0), kind)):
        grad_hidden, grad_weight = gradients([output], (hidden, weight))
        assert grad_hidden.shape == hidden.shape
        assert torch.equal(grad_weight, torch.zeros_like(weight))


def test_the_teacher_gets_no_gradient(kind):
    teacher = FullTeacher(*layer(), kind)
    outputs_of(*layer(), torch.randint(50, (9, 3)), teacher)[-1].sum().backward()
    assert teacher.hidden.grad is None
    assert teacher.weight.grad is None


@pytest.mark.parametrize("frozen", [0, 1], ids=["hidden", "weight"])
def test_a_frozen_input_skips_its_product(frozen, kind):
    inputs, ids, teacher = layer(), torch.randint(50, (9, 3)), FullTeacher(*layer(), kind)
    trained = inputs[1 - frozen]

    def backward():
        outputs = outputs_of(*inputs, ids, teacher)
        with Recorder() as recorder:
            return gradients(outputs, trained), recorder.calls["addmm_"] + recorder.calls["mm"]

    expected, all_products = backward()
    inputs[frozen].requires_grad_(False)
    actual, products = backward()
    torch.testing.assert_close(actual, expected)
    assert all_products - products == (2 if kind is ROUTES["by_autograd"] else 1)  # one tile, and one strip


@pytest.mark.parametrize(("positions", "products"), [(4, 3), (5, 4)])
def test_logits_no_larger_than_the_weight_are_not_made_again_and_take_no_more_memory(positions, products):
    (hidden, weight), ids = layer(positions, vocab=1000, width=4), torch.randint(50, (positions, 3))
    with Recorder() as recorder:
        log_probs = LinearHead(hidden, weight).score(ids).log_probs
        grads = gradients([log_probs], (hidden, weight))
    assert recorder.calls["addmm_"] + recorder.calls["mm"] == products
    assert recorder.live < grads[1].nbytes + 4096


def test_a_pass_without_gradient_keeps_no_logits():
    hidden, weight = layer(4, vocab=200_000)
    with torch.no_grad(), Recorder() as recorder:
        LinearHead(hidden, weight).score(torch.randint(50, (4, 3)))
    assert recorder.peak < weight.nbytes / 4


def test_outputs_without_a_gradient_cost_nothing_in_backward(kind):
    (hidden, weight), ids = layer(), torch.randint(50, (9, 3))
    calls = []
    for log_probs in (
        LinearHead(hidden, weight).score(ids, topk=3).log_probs,
        outputs_of(hidden, weight, ids, FullTeacher(*layer(), kind))[0],
    ):
        with Recorder() as recorder:
            gradients([log_probs], (hidden, weight))
        calls.append(recorder.calls)
    assert calls[0] == calls[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("positions", [3, 9])
def test_autocast_changes_nothing(positions, dtype, kind, device):
    (hidden, weight), ids = layer(positions, dtype=dtype), torch.arange(3 * positions).view(-1, 3)
    teacher = FullTeacher(*layer(positions, dtype=dtype), kind, merged_ids=(0, 2))

    def run():
        outputs, top = outputs_of(hidden, weight, ids, teacher), LinearHead(hidden, weight).top(4, ids)
        return *outputs, *gradients(outputs, (hidden, weight)), top.log_probs, top.rest

    with torch.autocast(device, dtype=torch.bfloat16):
        inside = run()
    torch.testing.assert_close(inside, run(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hidden", "weight", "ids", "temperature", "message"),
    [
        ((1, 2, 4), (5, 4), [[0], [0]], 1, r"hidden must be \[T, H\].*\[1, 2, 4\]"),
        ((2, 4), (4, 5), [[0], [0]], 1, r"\[2, 4\] and \[4, 5\]"),
        ((2, 4), (5, 4), [0, 0], 1, r"ids must be \[T, K\]"),
        ((2, 4), (5, 4), [[0]], 1, "T=2"),
        ((2, 4), (5, 4), [[0.0], [1.0]], 1, "integers"),
        ((2, 4), (5, 4), [[0], [5]], 1, "between 0 and 4, but one is 5"),
        ((2, 4), (5, 4), [[0], [-1]], 1, "between 0 and 4, but one is -1"),
        ((2, 4), (5, 4), [[0], [0]], 0, "temperature=0"),
    ],
)
def test_head_log_probs_names_bad_input(hidden, weight, ids, temperature, message):
    with pytest.raises(ValueError, match=message):
        head_log_probs(torch.zeros(hidden), torch.zeros(weight), torch.tensor(ids), temperature=temperature)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_kernel_that_cannot_serve_is_named():
    inputs = *layer(), torch.zeros(9, 1, dtype=torch.long)
    with pytest.raises(ValueError, match=r"kernel='cuda' is unknown\. Choose from auto, triton, torch"):
        head_log_probs(*inputs, kernel="cuda")
    with pytest.raises(RuntimeError, match="need a GPU, and the tensors are on cpu"):
        head_log_probs(*inputs, kernel="triton")


def test_score_names_bad_options():
    head, ids = LinearHead(*layer()), torch.full((9, 1), 40)
    for options, message in [
        ({"vocab_size": 51}, "vocab_size=51"),
        ({"vocab_size": 40}, "between 0 and 39, but one is 40"),
        ({"topk": 51}, "topk=51"),
        ({"teacher": FullTeacher(*layer(vocab=51), jsd)}, r"weight \[50, width\]"),
        ({"teacher": FullTeacher(*layer(positions=8), jsd)}, r"hidden must be \[9, width\]"),
        ({"teacher": FullTeacher(*layer(), jsd, merged_ids=(0, 50))}, "merged_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            head.score(ids, **options)
