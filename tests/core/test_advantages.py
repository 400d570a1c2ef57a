import pytest
import torch

from tests.core.peer_values import ADVANTAGE
from verl_opd.core import teacher_advantage


@pytest.mark.parametrize("case", ADVANTAGE["cases"], ids=lambda case: case["peer"])
def test_matches_the_peers(case):
    inputs = (torch.tensor(ADVANTAGE[name]) for name in ("teacher_log_probs", "student_log_probs", "mask"))
    torch.testing.assert_close(teacher_advantage(*inputs, **case["options"]), torch.tensor(case["advantages"]))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("discount", "clip"), [(0.0, None), (0.9, 0.5), (1.0, None)])
def test_masked_tokens_are_as_if_they_were_not_there(seed, discount, clip):
    generator = torch.Generator().manual_seed(seed)
    teacher, student = -3 * torch.rand(2, 3, 1 + 7 * seed, generator=generator)
    mask = torch.rand(teacher.shape, generator=generator) < 0.6
    expected = torch.zeros_like(teacher)
    for row in range(3):
        later = 0.0
        for column in reversed(mask[row].nonzero()[:, 0].tolist()):
            difference = float(teacher[row, column] - student[row, column])
            later = discount * later + (max(-clip, min(clip, difference)) if clip else difference)
            expected[row, column] = 0.7 * later
    spoilt = teacher.masked_fill(~mask, torch.nan), student.masked_fill(~mask, -torch.inf).requires_grad_()
    advantages = teacher_advantage(*spoilt, mask, coef=0.7, discount=discount, clip=clip)
    torch.testing.assert_close(advantages, expected)
    assert not advantages.requires_grad


def test_the_expected_policy_gradient_is_that_of_reverse_kl():
    logits = torch.tensor([[0.6, 0.3, 0.1]]).log().requires_grad_()
    student = logits.log_softmax(1)
    advantages = teacher_advantage(torch.tensor([[0.1, 0.3, 0.6]]).log(), student, torch.ones(1, 3))
    (student.exp().detach() * -advantages * student).sum().backward()
    assert logits.grad[0].tolist() == pytest.approx([0.5375, -0.2688, -0.2688], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "named"), [({"discount": 2}, "discount"), ({"clip": 0}, "clip"), ({"mask": torch.ones(3)}, "shape")]
)
def test_bad_arguments_are_named(options, named):
    with pytest.raises(ValueError, match=named):
        teacher_advantage(torch.zeros(1, 3), torch.zeros(1, 3), **{"mask": torch.ones(1, 3)} | options)
