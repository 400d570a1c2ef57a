"""The training loss on nested batches, against the same objective written out on dense ones."""

import functools
import math

import pytest
import torch
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from tests.support.batches import STOP, TOPK, DenseBatch, run_loss, training_loss
from tests.support.dense_objectives import OBJECTIVES, dense_loss
from tests.support.runs import ACTOR
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.score_fields import SCORE_FIELDS

AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
WITH_PASS = "algorithm.force_on_policy_ratio=false"
cached_loss = functools.cache(training_loss)


def assert_same(got, expected):
    torch.testing.assert_close(got[:2], expected[:2], atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("mode", AGGREGATIONS)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_nested_equals_dense_however_it_is_split_and_whatever_is_masked(name, mode):
    loss = training_loss(*OBJECTIVES[name], f"{ACTOR}.loss_agg_mode={mode}")
    for seed, stored in enumerate([(), ("old_log_probs",), ("old_log_probs", "rollout_is_weights")]):
        batch, fields = DenseBatch.random(seed + len(name) + len(mode)), ("advantages", "ref_log_prob", *stored)
        whole = run_loss(loss, batch, batch.as_nested(loss.spec, fields))
        assert_same(whole, dense_loss(name, batch, fields, mode))
        spoilt = batch.as_nested(loss.spec, fields, filler=[math.nan, -math.inf, 1e30][seed])
        split = run_loss(loss, batch, spoilt, *[(1, 4), (2, 2), (4, 1)][seed])
        assert_same(split, whole)
        exact = [metric for metric in whole[2] if "clipfrac" not in metric and "ppo_kl" not in metric]
        assert {metric: split[2][metric] for metric in exact} == pytest.approx(
            {metric: whole[2][metric] for metric in exact}, abs=1e-4
        )


@pytest.mark.parametrize("policy_loss", sorted(set(core_algos.POLICY_LOSS_REGISTRY) - {"bypass_mode"}))
def test_the_teacher_term_works_under_each_of_verls_policy_losses(policy_loss):
    options = ("algorithm=opd_pg", f"{ACTOR}.policy_loss.loss_mode={policy_loss}", f"{ACTOR}.policy_loss.dro_beta=0.1")
    loss, batch = training_loss(*options, f"{ACTOR}.policy_loss.clip_cov_lb=99"), DenseBatch.random(0)
    data, live = batch.as_nested(loss.spec, ["advantages"]), batch.mask.any(1)
    got = run_loss(loss, batch, data)
    log_q, log_p = (
        x.log_softmax(-1).gather(-1, batch.responses[..., None])[live, :, 0]
        for x in (batch.student_logits, batch.teacher_logits)
    )
    advantages = (batch.fields["advantages"][live] + log_p - log_q).detach() * batch.mask[live]
    loss.actor_config.global_batch_info.clear()
    policy = core_algos.get_policy_loss_fn(policy_loss)
    expected, _ = policy(log_q.detach(), log_q, advantages, batch.mask[live], "token-mean", loss.actor_config)
    assert_same(got, (expected.detach(), torch.autograd.grad(expected, batch.student_logits)[0]))
    assert_same(run_loss(loss, batch, data, ranks=2, micro_batch_size=1), got)


@pytest.mark.parametrize("name", ["reverse_kl", "k1", "opd_grpo with everything"])
@pytest.mark.parametrize(
    "correction",
    [{"rollout_is": "token"}, {"rollout_is": "sequence", "rollout_rs": "token_k1", "rollout_rs_threshold": "0.7_1.4"}],
)
def test_corrections_made_in_the_loss_equal_those_made_after_the_old_pass(name, correction):
    options = (
        *OBJECTIVES[name],
        *(f"algorithm.rollout_correction.{key}='{value}'" for key, value in correction.items()),
    )
    options += ("algorithm.seq_logprob_error_threshold=1.35",)
    skipping, with_pass, batch = training_loss(*options), training_loss(*options, WITH_PASS), DenseBatch.random(3)
    fields = ["advantages", "ref_log_prob", "rollout_log_probs"]
    skipped = run_loss(skipping, batch, batch.as_nested(skipping.spec, fields), ranks=2, micro_batch_size=1)

    old = batch.fields["old_log_probs"] = (
        batch.student_logits.detach().log_softmax(-1).gather(-1, batch.responses[..., None])[..., 0]
    )
    weights, kept, _ = compute_rollout_correction_and_rejection_mask(
        old, batch.fields["rollout_log_probs"], batch.mask.long(), **correction
    )
    batch.fields["rollout_is_weights"] = weights.batch["rollout_is_weights"]
    data = batch.as_nested(with_pass.spec, [*fields, "old_log_probs", "rollout_is_weights"])
    data["response_mask"] = batch_layout.nested([row[:length] for row, length in zip(kept, batch.lengths, strict=True)])
    assert_same(skipped, run_loss(with_pass, batch, data))
    error = ((old - batch.fields["rollout_log_probs"]).abs().exp() * batch.mask).sum(1) / batch.mask.sum(1)
    assert (
        0
        < skipped[2]["seq_logprob_error_masked_share"]
        == pytest.approx((error > 1.35).sum() / batch.mask.any(1).sum())
    )


def test_sequences_past_the_error_threshold_get_no_gradient():
    loss, batch = training_loss("algorithm.seq_logprob_error_threshold=3"), DenseBatch.random(0)
    batch.fields["rollout_log_probs"][0] -= 2
    _, gradient, _ = run_loss(loss, batch, batch.as_nested(loss.spec, ["rollout_log_probs"]))
    assert not gradient[0].any() and gradient[1:].any()


@pytest.mark.parametrize("name", ["reverse_kl", "k3", "forward_kl_topk", "opd_pg"])
def test_importance_weights_of_zero_give_no_loss(name):
    loss, batch = cached_loss(*OBJECTIVES[name]), DenseBatch.random(0)
    batch.fields["rollout_is_weights"].zero_()
    value, gradient, _ = run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages", "rollout_is_weights"]))
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_batch_with_no_live_token_gives_zero_and_the_usual_metrics(name):
    loss, batch, fields = cached_loss(*OBJECTIVES[name]), DenseBatch.random(0), ["advantages", "ref_log_prob"]
    usual = run_loss(loss, batch, batch.as_nested(loss.spec, fields))[2]
    batch.mask[:] = False
    value, gradient, metrics = run_loss(loss, batch, batch.as_nested(loss.spec, fields, filler=math.nan))
    assert value == 0 and not gradient.any() and metrics.keys() == usual.keys()


@pytest.mark.parametrize("name", ["k1", "k2", "opd_pg", "reverse_kl"])
def test_a_servers_minus_infinity_is_bounded_and_counted(name):
    loss, batch = (
        training_loss(*OBJECTIVES[name][:2] if name != "opd_pg" else ["algorithm=opd_pg"]),
        DenseBatch.random(0),
    )
    data = batch.as_nested(loss.spec, ["advantages"])
    before = run_loss(loss, batch, data)[0]
    data[SCORE_FIELDS["sampled"]].values()[0] = -9999
    data[SCORE_FIELDS["log_probs"]].values()[0, -1] = -9999
    value, gradient, metrics = run_loss(loss, batch, data)
    tokens = batch.mask.sum()
    assert abs(value - before) * tokens < (450 if name == "k2" else 30) and gradient.abs().max() * tokens < 30
    assert metrics["distillation/clamped_share"] == pytest.approx(1 / tokens)


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name != "dr_grpo"])
def test_every_objective_has_the_same_diagnostics(name):
    loss, batch = cached_loss(*OBJECTIVES[name]), DenseBatch.random(1)
    metrics = run_loss(loss, batch, batch.as_nested(loss.spec, ["advantages", "ref_log_prob"]))[2]
    q, p, mask = batch.student_logits.detach().softmax(-1), batch.teacher_logits.detach().softmax(-1), batch.mask
    d = (p / q).gather(-1, batch.responses[..., None])[..., 0].log()[mask]
    top = p.topk(TOPK).indices
    last = [(row, int(live.nonzero()[-1])) for row, live in enumerate(mask) if live.any()]
    expected = {
        "entropy": -(q * q.log()).sum(-1)[mask].mean(),
        "distillation/sampled_reverse_kl": -d.mean(),
        "distillation/sampled_k3": (d.exp() - d - 1).mean(),
        "distillation/student_mass": q.gather(-1, top).sum(-1)[mask].mean(),
        "distillation/teacher_mass": p.gather(-1, top).sum(-1)[mask].mean(),
        "distillation/overlap_ratio": (top[..., None] == q.topk(TOPK).indices[..., None, :])
        .any(-1)[mask]
        .float()
        .mean(),
        "distillation/teacher_stop_prob": sum(p[at][STOP] for at in last) / len(last),
        "distillation/truncated_share": sum(batch.responses[at] != STOP for at in last) / len(last),
    }
    if name == "opd_pg":
        expected["distillation/clamped_share"] = (d.abs() > 2).float().mean()
    assert {key: metrics[key] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-4
    )
