import inspect

import pytest
import torch

from tests.objectives.peer_values import CASES, INPUTS
from verl_opd import objectives
from verl_opd.core.log_probs import ABSENT
from verl_opd.objectives.slots import DIVERGENCE, TOKEN_ADVANTAGE, read_function


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["function"])
def test_values_and_gradients_match_the_peers(case):
    inputs = {name: torch.tensor(values) for name, values in INPUTS.items()}
    logits, mask = inputs["student_logits"].requires_grad_(), inputs["mask"]
    q, p, r = (inputs[f"{model}_logits"].log_softmax(-1) for model in ("student", "teacher", "reference"))
    log_q, log_p, log_r = (side.gather(-1, inputs["sampled"][..., None])[..., 0] * mask for side in (q, p, r))
    top = p.topk(case.get("topk", 6)).indices
    fields = {
        "student": q.gather(-1, top).log_softmax(-1),
        "teacher": p.gather(-1, top).log_softmax(-1),
        "log_prob": log_q,
        "old_log_prob": log_q.detach(),
        "teacher_log_prob": log_p,
        "ref_log_prob": log_r,
        "reward_advantage": inputs["group_advantage"][:, None] * mask,
    }
    function = getattr(objectives, case["function"])
    parameters = inspect.signature(function).parameters
    assert {name: each.default for name, each in parameters.items() if name not in fields} == case["options"]
    result = function(*(fields[name] for name in parameters if name in fields))

    def assert_near(got, right):
        torch.testing.assert_close(got, torch.as_tensor(right), atol=1e-5, rtol=0)

    if "per_token" in case:
        assert_near(result, case["per_token"])
    if "advantages" in case:
        assert_near(result, torch.tensor(case["advantages"]) * mask)
        assert not result.requires_grad
    else:
        loss = ((result if result.requires_grad else -result * log_q) * mask).sum() / mask.sum()
        assert_near(loss, case["loss"])
        assert_near(torch.autograd.grad(loss, logits)[0], case["gradient"])


def test_the_peers_cover_all_but_the_four_of_core():
    covered = {case["function"] for case in CASES}
    assert set(objectives.__all__) - covered == {"reverse_kl", "forward_kl", "mixed_kl", "jsd"} and len(covered) == 9


@pytest.mark.parametrize("name", DIVERGENCE.built_ins)
@pytest.mark.parametrize("seed", range(3))
def test_a_divergence_is_zero_between_equals_and_ignores_unused_slots(name, seed):
    function = getattr(objectives, name)
    student, teacher = (8 * torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(seed))).log_softmax(-1)
    torch.testing.assert_close(function(teacher, teacher), torch.zeros(5), atol=1e-6, rtol=0)
    wider = torch.nn.functional.pad(student, (0, 2), value=ABSENT).requires_grad_()
    value = function(wider, torch.nn.functional.pad(teacher, (0, 2), value=-30.0))
    torch.testing.assert_close(value, function(student, teacher))
    assert torch.autograd.grad(value.sum(), wider)[0].isfinite().all()


def test_the_skews_end_in_the_plain_kl():
    student, teacher = torch.tensor([[0.6, 0.4], [0.1, 0.9]]).log()
    assert objectives.skew_forward_kl(student, teacher, alpha=0) == pytest.approx(0.55066, abs=1e-5)
    assert objectives.skew_reverse_kl(student, teacher, alpha=0) == pytest.approx(0.75068, abs=1e-5)


@pytest.mark.parametrize("name", objectives.__all__)
def test_a_built_in_fits_a_slot_by_its_signature_alone(name):
    slot = DIVERGENCE if name in DIVERGENCE.built_ins else TOKEN_ADVANTAGE
    assert read_function(slot, name, {}, {}).load().func is getattr(objectives, name)
