"""What a user's function may do at masked tokens, and what is noted when it goes wrong."""

import pytest
import torch

from tests.support import own_objectives, reference
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.heads.protocol import FullTeacher
from verl_opd.objectives.watched import WatchedFunction

MASK = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0]]).bool()


def call(function):
    values = torch.tensor([[-1.0, 0, -2, 0], [0, 0, 0, 0]], requires_grad=True)
    watched = WatchedFunction("mine", function)
    result = watched.of_fields([values, MASK], MASK)
    result.sum().backward()
    assert values[0].tolist() == [-1, 0, -2, 0] and result.isfinite().all() and values.grad.isfinite().all()
    return result[MASK].tolist(), values.grad[MASK].tolist(), watched.fault()


@pytest.mark.parametrize(
    ("function", "values", "gradients"),
    [
        (lambda x, mask: x, [-1, -2], [1, 1]),
        (lambda x, mask: x / mask, [-1, -2], [1, 1]),
        (lambda x, mask: x.cumsum(-1) / mask, [-1, -3], [2, 1]),
        (lambda x, mask: x.sum(-1, keepdim=True) / x, [3, 1.5], [1.5, -0.75]),
        (lambda x, mask: x.cumsum(-1) * (1 + mask.float().log()), [-1, -3], [2, 1]),
        (lambda x, mask: x.square().sqrt(), [1, 2], [-1, -1]),
        (lambda x, mask: x.mul_(2), [-2, -4], [2, 2]),
        (lambda x, mask: x < -1.5, [0, 1], [0, 0]),
    ],
)
def test_masked_tokens_do_no_harm(function, values, gradients):
    assert call(function) == (pytest.approx(values), pytest.approx(gradients), None)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, mask: 1 / (x + 2), "mine returns NaN or infinity at a token that counts"),
        (lambda x, mask: (x + 2).sqrt(), "mine has a gradient that is NaN or infinite"),
        (lambda x, mask: x.sum(-1), "mine returns the shape [2], and must return"),
        (lambda x, mask: None, "mine returns a NoneType"),
        (lambda x, mask: x[5], "mine raises IndexError: index 5 is out of bounds"),
        (lambda x, mask: x.exp().mul_(2), "mine cannot be differentiated"),
    ],
)
def test_a_fault_is_noted_and_not_raised(function, words):
    assert words in call(function)[2]


def test_autocast_does_not_reach_the_function():
    with torch.autocast("cpu", torch.bfloat16):
        assert call(lambda x, mask: x @ (1.001 * torch.eye(4)))[0] == pytest.approx([-1.001, -2.002])


@pytest.mark.parametrize("head", [LinearHead, lambda hidden, weight: LogitsHead(hidden @ weight.T)])
def test_a_divergence_on_the_whole_vocabulary(head):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, their_hidden, their_weight = (torch.randn(size, 5, generator=generator) for size in (40, 30) * 2)
    trained = hidden.requires_grad_(), weight.requires_grad_()
    watched = WatchedFunction("mine", own_objectives.chernoff)
    teacher = FullTeacher(their_hidden, their_weight, watched.of_distributions, merged_ids=(3, 7))
    got = head(*trained).score(torch.zeros(40, 1).long(), temperature=0.8, teacher=teacher).divergence
    q, p = (reference.symbol_probs(x, 0.8, (3, 7)) for x in (hidden @ weight.T, their_hidden @ their_weight.T))
    right = (1 - (q * p + 1e-300).sqrt().sum(-1)).float()
    torch.testing.assert_close(got, right)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), trained) for each in (got, right)))
    assert watched.fault() is None
