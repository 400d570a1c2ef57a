"""A linear head's scores in plain float64 autograd on the whole logits, and how close a head must come."""

import math

import pytest
import torch

from verl_opd.core.divergences import DIVERGENCES
from verl_opd.core.heads import projection
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import FullTeacher, Scores
from verl_opd.core.log_probs import ABSENT, NO_ID

KINDS = ("reverse_kl", "forward_kl", "mixed_kl", "jsd")
DIFFERENTIABLE = ("log_probs", "rest", "entropy", "divergence", "log_norm")
needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def normal(*shape):
    """The same numbers on every device."""
    return torch.randn(shape, device="cpu").to(torch.get_default_device())


def layer(positions=11, vocab=101, width=8, dtype=torch.float32, spread=3.0):
    """Hidden states and a weight whose logits have a standard deviation of `spread`."""
    hidden, weight = normal(positions, width), normal(vocab, width) * spread / math.sqrt(width)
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
        log_norm=(hidden.double() @ weight.double()[:vocab_size].T / temperature).logsumexp(dim=1),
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


def assert_matches_naive(hidden, weight, ids, *, bound=1e-5, grad_bound=None, kernel="torch", **options):
    """Every output's value; both gradients of each output alone, and of all together."""
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    actual, expected = (
        LinearHead(hidden, weight, kernel).score(ids, **options),
        naive_scores(*exact_inputs, ids, **options),
    )
    names = [name for name in DIFFERENTIABLE if getattr(expected, name) is not None]
    assert names == [name for name in DIFFERENTIABLE if getattr(actual, name) is not None]
    upstream = {name: normal(*getattr(actual, name).shape) for name in names}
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


def assert_as_exact_as_plain_fp32(kernel, output, kind, positions):
    """Over many draws, since at a spread of 50 no fp32 method keeps to a fixed bound on all of them."""

    def gradient(values):
        return torch.autograd.grad(values.sum(), hidden)[0]

    def plain(dtype):
        q, p = ((h.to(dtype) @ w.to(dtype).T / 0.7).log_softmax(dim=1) for h, w in ((hidden, weight), theirs))
        return gradient(DIVERGENCES[kind](q, p) if kind else -(q.exp() * q).sum(dim=1))

    errors = []
    for _ in range(15):
        (hidden, weight), theirs = layer(positions, spread=50), layer(positions, spread=50)
        options = {"teacher": FullTeacher(*theirs, DIVERGENCES[kind])} if kind else {"entropy": True}
        scores = LinearHead(hidden, weight, kernel).score(
            torch.tensor([[0, 5]] * positions), temperature=0.7, **options
        )
        exact, sides = plain(torch.float64), (gradient(getattr(scores, output)), plain(torch.float32))
        errors.append(torch.stack([(side - exact).abs().max() / exact.abs().max().clamp(min=1) for side in sides]))
    ours, plains = torch.stack(errors).quantile(0.75, dim=0)
    assert ours <= 8 * plains


def assert_likeliest(ids, hidden, weight, k, vocab_size=None):
    """By value, since rounding may swap near ties."""
    full = naive_log_probs(hidden, weight, 1.0, vocab_size)
    assert_within(full.gather(1, ids), full.topk(k).values, 1e-6)
    assert (ids.sort(dim=1).values.diff(dim=1) > 0).all()


def multiply_without_upcasting(monkeypatch):
    """Takes a GPU's route on a CPU: 16-bit operands, and stand-ins for the products that sum them in fp32."""

    def widening(product):
        def multiply(*operands, out_dtype=None, out):
            assert operands[-2].dtype == operands[-1].dtype and out.dtype == (out_dtype or operands[-1].dtype)
            return out.copy_(product(*(operand.float() for operand in operands)))

        return multiply

    monkeypatch.setattr(projection, "_widens_in_products", lambda hidden, weight: True)
    for name in ("mm", "addmm"):
        monkeypatch.setattr(torch, name, widening(getattr(torch, name)))
