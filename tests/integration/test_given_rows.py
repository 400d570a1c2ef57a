"""Rows with a given answer in the loss and the advantages, against plain recomputations and Liger-Kernel's values."""

import pytest
import torch
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils.tensordict_utils import assign_non_tensor, get_tensordict

from tests.integration.test_own_functions import assert_loss, sampled
from tests.objectives.peer_values import INPUTS, WITH_NLL
from tests.support import reference
from tests.support.batches import LONGEST, TOPK, DenseBatch, run_loss, training_loss
from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, SUPPORT
from verl_opd.config.given import given_answers_of
from verl_opd.config.objective import describe_objective
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import nested
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.driver.reward_advantages import advantage_fields
from verl_opd.integration.worker.diagnostics import counts_by_kind, settle_kinds

GIVEN = "distillation.off_policy"
MIXED = (f"{GIVEN}.share=0.5", f"{GIVEN}.nll_coef=0.3")
# In pairs, so that a micro-batch of two has both kinds, or either alone.
IS_GIVEN = torch.tensor([1, 1, 0, 1, 0, 0, 1, 0]).bool()[:, None]
OWN = f"{SUPPORT}/own_objectives.py"


def run_with_sources(loss, batch, fields=("advantages",), is_given=IS_GIVEN, **split):
    data = batch.as_nested(loss.spec, fields)
    data[batch_layout.GIVEN] = is_given.long()
    if not loss.spec.given.are_taught:
        data[batch_layout.TEACHER] = torch.where(is_given, batch_layout.NO_TEACHER, 0)
    assign_non_tensor(data, **{key: int(count) for key, count in counts_by_kind(ResponseIndex(data)).items()})
    value, gradient, metrics = run_loss(loss, batch, data, **split or {"ranks": 2, "micro_batch_size": 2})
    metrics = {f"actor/{name}": value for name, value in metrics.items()}
    settle_kinds(metrics)
    return value, gradient, metrics


def distributions(batch):
    return batch.student_logits.double().softmax(-1), batch.teacher_logits.detach().double().softmax(-1)


def reverse_kls(batch):
    """In the student's answer, with the sampled tail, and in a given one, with the bucket."""
    q, p = distributions(batch)
    return (reference.divergence(q, p, topk=TOPK, tail=tail, tokens=batch.responses) for tail in ("sampled", "bucket"))


def objectives(batch):
    """By their overrides: a token's loss in the student's answer, and in a given one beside the NLL."""
    (log_q, log_p), reward, (q, _) = sampled(batch), batch.fields["advantages"], distributions(batch)
    ratio, gap, (kl, bucket) = (log_q - log_q.detach()).exp(), (log_p - log_q).detach(), reverse_kls(batch)
    gated = (5 * gap).sigmoid() * (log_p - log_q)
    to_reference, entropy = (log_q - batch.fields["ref_log_prob"]) ** 2 / 2, -(q * q.log()).sum(-1)
    regularized = f"{ACTOR}.entropy_coeff=0.2 {ACTOR}.use_kl_loss=true {ACTOR}.kl_loss_coef=0.1 {ACTOR}.kl_loss_type=k2"
    return {
        "algorithm=opd": (kl, bucket),
        "algorithm=opd_grpo": (-(reward + gap) * ratio, 0),
        f"algorithm=opd_grpo {LOSS}.loss_mode=reverse_kl": (kl - (reward + gap) * ratio, bucket),
        f"{LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=true": (-gap * ratio, 0),
        f"{LOSS}.loss_mode=k2": ((log_p - log_q) ** 2 / 2,) * 2,
        regularized: (kl - 0.2 * entropy + 0.1 * to_reference, bucket),
        f"algorithm=opd_pg algorithm.token_advantage.fn={OWN}:twice_the_gap": (-2 * gap * ratio, 0),
        f"algorithm.token_weight.fn={OWN}:half_where_given": (kl, bucket / 2),
        "algorithm.token_loss.fn=sdar": (kl + gated, bucket + gated),
    }


@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean"])
@pytest.mark.parametrize("case", range(9))
def test_a_given_row_gets_the_direct_loss_and_the_nll_under_one_denominator(case, aggregation):
    batch = DenseBatch.random(case)
    overrides, (own, given) = list(objectives(batch).items())[case]
    loss = training_loss(*overrides.split(), *MIXED, f"{ACTOR}.loss_agg_mode={aggregation}")
    per_token = torch.where(IS_GIVEN, given - 0.3 * sampled(batch)[0], own)
    rows = [values[live] for values, live in zip(per_token, batch.mask, strict=True) if live.any()]
    expected = (torch.cat(rows) if aggregation == "token-mean" else torch.stack([row.mean() for row in rows])).mean()
    assert_loss(run_with_sources(loss, batch, ["advantages", "ref_log_prob"]), expected, batch)
    assert loss.fault() is None


@pytest.mark.parametrize("mode", sorted(POLICY_LOSS_REGISTRY.keys() - {"bypass_mode"}))
def test_no_policy_loss_reaches_a_given_row(mode):
    batch = DenseBatch.random(0)
    policy = (f"{ACTOR}.policy_loss.loss_mode={mode}", f"+{ACTOR}.policy_loss.dro_beta=0.1")
    loss = training_loss("algorithm=opd_grpo", *policy, *MIXED)
    _, gradient, _ = run_with_sources(loss, batch, ["advantages", "old_log_probs"])
    nll = -0.3 * sampled(batch)[0][batch.mask & IS_GIVEN].sum() / batch.mask.sum()
    (expected,) = torch.autograd.grad(nll, batch.student_logits)
    torch.testing.assert_close(gradient[IS_GIVEN[:, 0]], expected[IS_GIVEN[:, 0]], atol=1e-6, rtol=1e-5)
    assert gradient[~IS_GIVEN[:, 0]].abs().sum() > 0 and gradient.isfinite().all()


def test_importance_weights_and_rejection_leave_given_rows_alone():
    batch, correction = DenseBatch.random(1), "algorithm.rollout_correction"
    log_q = sampled(batch)[0]
    sampler = batch.fields["rollout_log_probs"] = batch.fields["rollout_log_probs"].masked_fill(IS_GIVEN, 0)
    errors = (log_q.detach() - sampler).abs().exp().masked_fill(~batch.mask, 0).sum(1) / batch.mask.sum(1)
    threshold = float(errors[[2, 4, 5]].sort().values[1:].mean())
    loss = training_loss(*MIXED, f"{correction}.rollout_is=token", f"algorithm.seq_logprob_error_threshold={threshold}")
    kl, bucket = reverse_kls(batch)
    weights = (log_q.detach() - sampler).exp().clamp(max=2) * (errors < threshold)[:, None]
    got = run_with_sources(loss, batch, ["rollout_log_probs"])
    assert_loss(got, torch.where(IS_GIVEN, bucket - 0.3 * log_q, weights * kl)[batch.mask].mean(), batch)
    assert got[2]["actor/seq_logprob_error_masked_share"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("case", WITH_NLL)
def test_the_nll_beside_a_divergence_matches_liger(case):
    def widened(name):
        values = torch.tensor(INPUTS[name])
        return torch.cat([values, values.new_zeros(2, LONGEST - 3, *values.shape[2:])], dim=1)

    student, teacher = (widened(f"{model}_logits").requires_grad_() for model in ("student", "teacher"))
    batch, peer = (
        DenseBatch([2, 2], [3, 3], widened("mask").bool(), widened("sampled"), student, teacher, {}),
        case["options"],
    )
    overrides = (f"{LOSS}.loss_mode=jsd", f"{LOSS}.reverse_weight={peer['beta']}", f"{LOSS}.topk=6", f"{GIVEN}.share=1")
    overrides += (f"{LOSS}.distillation_loss_coef={peer['soft']}", f"{GIVEN}.nll_coef={peer['hard']}")
    loss = training_loss(*overrides, vocab_size=6)
    value, gradient, _ = run_with_sources(loss, batch, [], torch.ones(2, 1).bool(), micro_batch_size=1)
    assert float(value) == pytest.approx(case["loss"], abs=1e-5)
    torch.testing.assert_close(gradient[:, :3], torch.tensor(case["gradient"]), atol=1e-5, rtol=0)


def test_metrics_keep_the_two_kinds_apart():
    batch = DenseBatch.random(2)
    (log_q, log_p), (q, _), (kl, bucket) = sampled(batch), distributions(batch), reverse_kls(batch)
    kl, own, given = kl.where(~IS_GIVEN, bucket), batch.mask & ~IS_GIVEN, batch.mask & IS_GIVEN
    expected = {
        "actor/distillation/loss": kl[batch.mask].mean(),
        "on_policy/loss": kl[own].mean(),
        "off_policy/loss": kl[given].mean(),
        "off_policy/nll": -log_q[given].mean(),
        "off_policy/response_length": given.sum() / given.any(1).sum(),
        "actor/distillation/sampled_reverse_kl": (log_q - log_p)[own].mean(),
        "actor/entropy": -(q * q.log()).sum(-1)[own].mean(),
    }
    metrics = run_with_sources(training_loss(*MIXED), batch)[2]
    assert {name: metrics[name] for name in expected} == pytest.approx({n: v.item() for n, v in expected.items()}, 1e-5)
    for is_given, absent in (
        (True, ("on_policy", "actor/entropy", "actor/distillation/sampled")),
        (False, "off_policy"),
    ):
        names = run_with_sources(training_loss(*MIXED), batch, is_given=torch.full((8, 1), is_given))[2]
        assert "actor/distillation/loss" in names and not [n for n in names if n.startswith(absent) or "@" in n]


def test_a_mini_batch_without_a_kind_does_not_dilute_its_mean():
    metrics = {"actor/@given": (1 + 0) / 2, "actor/@given:off_policy/nll": (3.0 + 0) / 2, "actor/loss": 1.0}
    settle_kinds(metrics)
    assert metrics == {"off_policy/nll": 3.0, "actor/loss": 1.0}


@pytest.mark.parametrize("estimator", ["opd_grpo", "rloo", "reinforce_plus_plus"])
@pytest.mark.parametrize("own_rows", [0, 3])
def test_advantages_and_weights_are_those_of_the_rollouts_alone(estimator, own_rows):
    overrides = ("algorithm=opd_grpo", f"algorithm.adv_estimator={estimator}", *MIXED)
    overrides += ("algorithm.force_on_policy_ratio=false", "algorithm.rollout_correction.rollout_is=token")
    overrides += ("algorithm.rollout_correction.rollout_is_batch_normalize=true",)
    rewards, old, uids = [0.0, 1.0, 0.0, 0.5][: 1 + own_rows], [-9.0, -1.0, -1.2, -0.9], ["g", "a", "a", "a"]
    columns = {
        "rm_scores": rewards,
        "response_mask": [1] * 4,
        "old_log_probs": old,
        "rollout_log_probs": [0.0] + [-1.0] * 3,
    }
    count = len(rewards)
    data = {name: nested([torch.tensor([value]) for value in values[:count]]) for name, values in columns.items()}
    data = get_tensordict(data | {"uid": uids[:count], batch_layout.GIVEN: torch.tensor([[1], [0], [0], [0]][:count])})
    keys = [f"{uid}_{number}_0" for number, uid in enumerate(uids[:count])]
    fields, metrics = advantage_fields(
        data, keys, config_with(*overrides).algorithm, training_loss(*overrides).spec, None
    )
    scale = 0.75 if estimator == "rloo" else 1
    assert fields["advantages"].values().tolist() == pytest.approx([0, scale, -scale, 0][:count], abs=1e-4)
    if own_rows:
        ratios = (torch.tensor(old[1:]) + 1).exp()
        assert fields["rollout_is_weights"].values().tolist() == pytest.approx(
            [1, *(ratios / ratios.mean()).tolist()], 1e-5
        )
        gap = (torch.tensor(old[1:]).exp() - torch.tensor(-1.0).exp()).abs().mean()
        assert metrics["training/rollout_probs_diff_mean"] == pytest.approx(float(gap), 1e-5)


def test_a_prompts_source_changes_with_seed_step_and_row_and_keeps_the_share():
    def choices(seed=0, step=1):
        config = config_with("algorithm=opd", f"{GIVEN}.share=0.3", f"{GIVEN}.steps=2", f"data.seed={seed}")
        given = given_answers_of(config, describe_objective(config, None))
        return torch.tensor([given.chooses(step, f"row {number}") for number in range(4000)])

    first = choices()
    assert first.equal(choices()) and first.float().mean() == pytest.approx(0.3, abs=0.03) and not choices(step=3).any()
    for other in (choices(seed=1), choices(step=2)):
        assert (first & other).float().mean() == pytest.approx(0.09, abs=0.02)
