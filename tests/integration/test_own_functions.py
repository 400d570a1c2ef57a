"""Users' functions and registered entries in the training loss, against plain recomputations."""

import math

import pytest
import torch

from tests.support import own_reference, own_registrations  # noqa: F401  (importing it registers its entries)
from tests.support.batches import TOPK, DenseBatch, run_loss, training_loss
from tests.support.runs import ACTOR, LOSS


def assert_loss(got, right, batch):
    gradient = torch.autograd.grad(right, batch.student_logits)[0]
    torch.testing.assert_close(got[:2], (right.detach().float(), gradient), atol=2e-5, rtol=1e-4)


def sampled(batch):
    sides = (batch.student_logits, batch.teacher_logits.detach())
    return [side.log_softmax(-1).gather(-1, batch.responses[..., None])[..., 0] for side in sides]


@pytest.fixture
def function(tmp_path):
    def save(parameters, body):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        file.write_text(f"def mine({parameters}):\n    return {body}\n")
        return f"{file}:mine"

    return save


@pytest.mark.parametrize("seed", range(6))
def test_the_four_slots_however_the_batch_is_split_and_whatever_is_masked(seed):
    loss, batch = training_loss(*own_reference.four_slots(), progress=0.25), DenseBatch.random(seed)
    reference = batch.student_logits.detach().flip(0)
    batch.fields["ref_log_prob"] = reference.log_softmax(-1).gather(-1, batch.responses[..., None])[..., 0]
    data = batch.as_nested(loss.spec, ["advantages", "ref_log_prob"], filler=[None, math.nan, -math.inf][seed % 3])
    got = run_loss(loss, batch, data, *[(1, 8), (2, 2), (4, 1)][seed // 2])

    terms = []
    for row, logits in enumerate(zip(batch.student_logits, batch.teacher_logits, reference, strict=True)):
        answer = batch.responses[row], batch.mask[row], float(batch.fields["advantages"][row, 0])
        terms += own_reference.answer_terms(logits, *answer, topk=TOPK, progress=0.25)
    right, metrics = own_reference.token_means(terms)
    assert_loss(got, right, batch)
    assert {name: got[2][name] for name in metrics} == pytest.approx(metrics, rel=1e-4)
    assert loss.fault() is None


def test_a_weight_leaves_the_denominator_and_the_other_terms_alone(function):
    weight = f"algorithm.token_weight.fn={function('log_prob, divergence', '(log_prob < -2) * divergence')}"
    options = (f"{LOSS}.loss_mode=k2", f"{LOSS}.loss_max_clamp=1", f"{ACTOR}.entropy_coeff=0.1")
    loss, batch = training_loss(weight, *options, f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"), DenseBatch.random(0)
    (log_q, log_p), q = sampled(batch), batch.student_logits.softmax(-1)
    k2 = (log_q - log_p).square() / 2
    per_token = (log_q < -2) * k2.detach() * k2.clamp(max=1) + 0.1 * (q * q.log()).sum(-1)
    right = ((per_token * batch.mask).sum(1) / batch.mask.sum(1).clamp(min=1)).sum() / batch.mask.any(1).sum()
    assert_loss(run_loss(loss, batch, batch.as_nested(loss.spec, [])), right, batch)


def test_with_no_teacher_and_with_importance_weights(function):
    own = f"algorithm.token_loss.fn={function('log_prob, reward_advantage', 'log_prob**2 * reward_advantage')}"
    loss, batch = training_loss("algorithm=dr_grpo", own, f"{ACTOR}.loss_agg_mode=token-sum"), DenseBatch.random(0)
    log_q, fields = sampled(batch)[0], batch.fields
    right = (log_q**2 - (log_q - log_q.detach()).exp()) * fields["advantages"] * fields["rollout_is_weights"]
    got = run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages", "rollout_is_weights"]))
    assert_loss(got, right[batch.mask].sum(), batch)


@pytest.mark.parametrize(("override", "factor"), [("reverse_weight=0.25", 0.25), ("options.reverse_weight=0.75", 0.75)])
def test_reverse_weight_reaches_an_option_of_that_name(function, override, factor):
    own = function("q, p, *, reverse_weight", "reverse_weight * (q.exp() * (q - p)).sum(-1)")
    scaled, plain = (
        training_loss(f"{LOSS}.loss_mode={own}", f"+{LOSS}.{override}"),
        training_loss(f"{LOSS}.tail=bucket"),
    )
    batch = DenseBatch.random(0)
    got, whole = (run_loss(loss, batch, batch.as_nested(loss.spec, []))[1] for loss in (scaled, plain))
    torch.testing.assert_close(got, factor * whole)


@pytest.mark.parametrize(
    ("key", "parameters", "body"),
    [
        (f"{LOSS}.loss_mode", "q, p", "(q - p).sum(-1).log()"),
        ("algorithm.token_advantage.fn", "log_prob", "(log_prob + 2).log()"),
        ("algorithm.token_weight.fn", "log_prob", "(log_prob + 2).log()"),
        ("algorithm.token_loss.fn", "log_prob", "(log_prob + 2).log()"),
    ],
)
def test_nan_at_a_live_token_names_the_function(function, key, parameters, body):
    named = f"{key}={function(parameters, body)}"
    loss, batch = training_loss(named), DenseBatch.random(0)
    run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages"]))
    assert loss.fault().startswith(f"{named} returns NaN or infinity")


@pytest.mark.parametrize("preset", ["opd", "opd_pg", "opd_grpo", "dr_grpo"])
@pytest.mark.parametrize("mode", ["own_sampled", "own_topk"])
def test_verls_registries_under_every_preset(preset, mode):
    options = (f"algorithm={preset}", "distillation.enabled=true", f"{ACTOR}.loss_agg_mode=token-mean")
    options += (f"{LOSS}.loss_mode={mode}", "algorithm.teacher_advantage.enabled=true")
    loss, batch = training_loss(*options, f"{ACTOR}.policy_loss.loss_mode=own_policy_loss"), DenseBatch.random(1)
    got = run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages"]), 2, 2)

    (log_q, log_p), (p, top) = sampled(batch), batch.teacher_logits.detach().softmax(-1).topk(TOPK)
    q = batch.student_logits.softmax(-1).gather(-1, top)
    direct = p[..., 0] * (p * (p / q).log()).sum(-1) + (1 + top[..., 0] % 2) * q.sum(-1)
    if mode == "own_sampled":
        direct = (log_q - log_p).cosh().log()
        assert got[2]["distillation/own_topk"] == TOPK
    if preset == "opd_pg":  # use_policy_gradient makes it an advantage, as in verl
        direct = direct.detach() * (log_q - log_q.detach()).exp()
    right = direct - 3 * (batch.fields["advantages"] + log_p - log_q.detach()) * log_q
    assert_loss(got, right[batch.mask].mean(), batch)


@pytest.mark.parametrize(
    ("overrides", "has_term"),
    [
        ("algorithm.adv_estimator=rloo", False),
        ("algorithm.adv_estimator=rloo algorithm.teacher_advantage.enabled=true", True),
        ("algorithm.adv_estimator=dr_grpo algorithm.teacher_advantage.enabled=true", True),
        ("algorithm.adv_estimator=opd_grpo", True),
        ("algorithm.adv_estimator=opd_grpo algorithm.teacher_advantage.enabled=false", False),
    ],
)
def test_the_teacher_term_joins_any_estimator(overrides, has_term):
    loss, batch = training_loss("algorithm=opd_grpo", *overrides.split()), DenseBatch.random(0)
    log_q, log_p = sampled(batch)
    right = -(batch.fields["advantages"] + has_term * (log_p - log_q.detach())) * (log_q - log_q.detach()).exp()
    assert_loss(run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages"])), right[batch.mask].mean(), batch)
