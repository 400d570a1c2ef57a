import math

import pytest
import torch

from tests.core.peer_values import DIVERGENCE
from verl_opd.core import divergence
from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, TeacherStates, TruncatedForwardKL, compare
from verl_opd.core.divergences import DIVERGENCES, TAILS, named_divergence
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.symbols import SharedVocabulary, top_symbols


def through_public_function(student, teacher, topk, support="teacher_topk", **options):
    ids = teacher.topk(teacher.shape[1] if support == "full" else topk).indices
    return divergence(student.log_softmax(1).gather(1, ids), teacher.log_softmax(1).gather(1, ids), **options)


def through_training_path(student, teacher, topk, support="teacher_topk", tail="bucket", **options):
    size, sampled = student.shape[1], torch.zeros(len(student), dtype=torch.long)
    vocabulary, identity = SharedVocabulary(size, (0,), merge_stops=True), torch.eye(size)
    scores = top_symbols(LogitsHead(teacher), topk, sampled, vocabulary)
    if options["kind"] == "forward_kl_topk":
        choice = TruncatedForwardKL(options.get("log_prob_min_clamp"))
    else:
        choice = DivergenceChoice(named_divergence(**options), support, tail)
    head, states = LinearHead(student, identity), TeacherStates(teacher, identity)
    return compare(head, sampled, scores, SamplingSpec(1.0, size), vocabulary, choice, states)["divergence"]


def value_and_gradient(route, student, teacher, topk, **options):
    student = torch.as_tensor(student).clone().requires_grad_()
    value = route(student, torch.as_tensor(teacher), topk, **options).mean()
    return value.item(), torch.autograd.grad(value, student)[0]


def logits(*probs):
    return torch.tensor([probs]).log()


both_routes = pytest.mark.parametrize("route", [through_public_function, through_training_path])


@both_routes
@pytest.mark.parametrize("case", DIVERGENCE["cases"], ids=lambda case: f"{case['peer']}-{case['support']}")
def test_matches_the_peers(route, case):
    inputs = (DIVERGENCE[name] for name in ("student_logits", "teacher_logits", "topk"))
    value, gradient = value_and_gradient(route, *inputs, support=case["support"], **case["options"])
    assert value == pytest.approx(case["token_mean"], abs=1e-6)
    torch.testing.assert_close(gradient, torch.tensor(case["gradient"]), atol=1e-6, rtol=0)


@both_routes
def test_the_bucket_sees_what_a_truncated_forward_kl_clamps_away(route):
    value, gradient = value_and_gradient(
        route, logits(0.7, 0.28, 0.01, 0.01), logits(0.4, 0.3, 0.15, 0.15), 2, kind="forward_kl"
    )
    assert value == pytest.approx(0.609, abs=1e-3)
    assert gradient[0].tolist() == pytest.approx([0.3, -0.02, -0.14, -0.14], abs=1e-5)


@pytest.mark.parametrize("options", [{"kind": "forward_kl"}, {"kind": "forward_kl_topk", "log_prob_min_clamp": -10.0}])
def test_a_token_that_the_student_has_all_but_lost_keeps_its_gradient(options):
    student, teacher = logits(1e-5, 0.5, 0.49999), logits(0.98, 0.015, 0.005)
    assert value_and_gradient(through_training_path, student, teacher, 2, **options)[1][0, 0] == pytest.approx(
        -0.98, abs=1e-3
    )


def test_the_gradient_of_reverse_kl_is_not_that_of_k3():
    _, gradient = value_and_gradient(
        through_public_function, logits(0.6, 0.3, 0.1), logits(0.1, 0.3, 0.6), 3, kind="reverse_kl"
    )
    assert gradient[0].tolist() == pytest.approx([0.5375, -0.2688, -0.2688], abs=1e-4)


@both_routes
@pytest.mark.parametrize("kind", DIVERGENCES)
@pytest.mark.parametrize("empty_tail", ["student", "teacher", "both"])
def test_an_empty_tail_gives_a_finite_value_and_a_sane_gradient(route, kind, empty_tail):
    peaked, spread = torch.tensor([[1.0, 0.0, -60.0, -60.0]]), torch.tensor([[0.5, 0.4, 0.0, 0.1]])
    student, teacher = (peaked if empty_tail in (side, "both") else spread for side in ("student", "teacher"))
    value, gradient = value_and_gradient(route, student, teacher, 2, kind=kind)
    assert -1e-6 <= value < 60 and gradient.abs().max() < 20 and gradient.sum().abs() < 1e-4


def test_training_pushes_mass_back_into_a_tail_that_the_student_has_emptied():
    student, teacher = torch.tensor([[0.0, 0.0, -30.0, -30.0]]), logits(0.4, 0.3, 0.15, 0.15)
    _, gradient = value_and_gradient(through_training_path, student, teacher, 2, kind="forward_kl")
    assert gradient[0].tolist() == pytest.approx([0.1, 0.2, -0.15, -0.15], abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", DIVERGENCES)
def test_the_bucket_is_a_lower_bound_that_rises_with_k(seed, kind):
    student, teacher = 3 * torch.randn(2, 16, 12, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    values = torch.stack([through_public_function(student, teacher, k, kind=kind) for k in range(1, 13)])
    assert (values >= 0).all() and (values.diff(dim=0) > -1e-9).all()
    torch.testing.assert_close(values[-1], through_public_function(student, teacher, 12, kind=kind, tail="renormalize"))


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", DIVERGENCES)
def test_identical_bf16_models_give_zero_and_the_teacher_gets_no_gradient(kind, tail):
    log_probs = (4 * torch.randn(32, 50, generator=torch.Generator().manual_seed(0))).log_softmax(1)[:, :9].bfloat16()
    student, teacher = log_probs.clone().requires_grad_(), log_probs.clone().requires_grad_()
    value = divergence(student, teacher, kind=kind, tail=tail)
    value.sum().backward()
    assert value.dtype == torch.float32 and value.abs().max() < 1e-6 and teacher.grad is None


@pytest.mark.parametrize(("weight", "kind"), [(0, "forward_kl"), (1, "reverse_kl")])
def test_the_ends_of_jsd_are_the_two_kls(weight, kind):
    pair = logits(0.6, 0.3), logits(0.1, 0.3)
    assert divergence(*pair, kind="jsd", reverse_weight=weight) == divergence(*pair, kind=kind) > 0.1


@pytest.mark.parametrize("impossible", [-math.inf, -9999.0])
def test_an_impossible_token_is_a_bounded_penalty(impossible):
    value = divergence(logits(0.5, 0.5), torch.tensor([[0.0, impossible]]), kind="reverse_kl")
    assert value.item() == pytest.approx(15 + math.log(0.5), abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"kind": "kl"}, {"tail": "drop"}, {"reverse_weight": 1.5}, {"teacher_log_probs": torch.zeros(1, 3)}]
)
def test_bad_arguments_are_named(options):
    arguments = {"student_log_probs": logits(0.5, 0.5), "teacher_log_probs": logits(0.5, 0.5), "kind": "jsd"}
    with pytest.raises(ValueError, match=next(iter(options)).split("_")[0]):
        divergence(**arguments | options)
