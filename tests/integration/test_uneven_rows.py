"""Rows of unequal length give the values of a padded batch, in memory that follows their tokens."""

import pytest
import torch
from verl.protocol import DataProto
from verl.trainer.ppo.core_algos import AdaptiveKLController
from verl.trainer.ppo.ray_trainer import apply_kl_penalty, compute_advantage
from verl.trainer.ppo.rollout_corr_helper import (
    compute_rollout_correction_and_add_to_batch,
    compute_rollout_correction_and_rejection_mask,
)
from verl.utils.debug.metrics import calculate_debug_metrics

from tests.support import uneven
from tests.support.batches import DenseBatch, run_loss, training_loss
from tests.support.configs import config_with
from tests.support.dense_objectives import OBJECTIVES, dense_loss
from tests.support.runs import ACTOR, LOSS, SUPPORT
from verl_opd.config.memory.estimate import distributions_bytes
from verl_opd.integration.batch import batch_layout, ragged
from verl_opd.integration.batch.batch_layout import nested
from verl_opd.integration.batch.ragged import RaggedRows, rows_of_like_length
from verl_opd.integration.batch.sampler_mismatch import correction
from verl_opd.integration.driver.reward_advantages import advantage_fields
from verl_opd.integration.driver.scored_batch import ScoredBatch
from verl_opd.integration.worker.policy_gradient import ROW_BY_ROW
from verl_opd.integration.worker.report import RankReport

FIELDS = ("advantages", "ref_log_prob", "old_log_probs", "rollout_is_weights")
CORRECTION, FUNCTIONS = "algorithm.rollout_correction", f"{SUPPORT}/own_objectives.py"


def allow_no_padding(monkeypatch):
    """Each length then has a group of its own."""
    monkeypatch.setattr(ragged, "SPARE_NUMBERS", 0)
    monkeypatch.setattr(ragged, "MOST_PADDED", 1)


@pytest.fixture
def no_padding(monkeypatch):
    allow_no_padding(monkeypatch)


def test_rows_are_grouped_only_where_padding_would_cost():
    assert rows_of_like_length([3, 100, 2, 90, 3], spare=0) == [[1, 3], [0, 2, 4]]
    assert rows_of_like_length([3, 100, 2, 90, 3], spare=300) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_loss_by_groups_is_the_dense_one(name, no_padding):
    batch, aggregation = DenseBatch.random(len(name)), "seq-mean-token-mean"
    loss = training_loss(*OBJECTIVES[name], f"{ACTOR}.loss_agg_mode={aggregation}")
    data = batch.as_nested(loss.spec, FIELDS, filler=torch.nan)
    assert len(RaggedRows(data["loss_mask"]).groups()) > 2
    expected = dense_loss(name, batch, FIELDS, aggregation)
    torch.testing.assert_close(run_loss(loss, batch, data)[:2], expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        *(f"{ACTOR}.policy_loss.loss_mode={mode}" for mode in (*ROW_BY_ROW, "kl_cov")),
        f"algorithm.token_loss.fn={FUNCTIONS}:drift distillation.distillation_loss.loss_mode=jsd "
        f"algorithm.token_weight.fn={FUNCTIONS}:sure_teacher algorithm.seq_logprob_error_threshold=1.5",
    ],
)
def test_groups_change_no_policy_loss_function_or_metric(overrides, monkeypatch):
    loss, batch = training_loss("algorithm=opd_grpo", *overrides.split()), DenseBatch.random(3)
    data = batch.as_nested(loss.spec, (*FIELDS, "rollout_log_probs"))
    whole = run_loss(loss, batch, data)
    allow_no_padding(monkeypatch)
    grouped = run_loss(loss, batch, data)
    assert whole[1].any() and loss.fault() is None
    torch.testing.assert_close(grouped[:2], whole[:2])
    assert grouped[2] == pytest.approx(whole[2], abs=1e-5)


SETTINGS = {"rollout_is": None, "rollout_is_threshold": 2.0, "rollout_rs": None, "rollout_rs_threshold": None}
WEIGHINGS = [
    {"rollout_is": level, "rollout_is_threshold": threshold, "rollout_is_batch_normalize": normalizes}
    for level in ("token", "sequence")
    for threshold, normalizes in ((1.3, False), ("0.8_1.4", True))
]
REJECTIONS = [
    {"rollout_rs": "token_k1,seq_sum_k1, seq_mean_k1", "rollout_rs_threshold": "0.5_1.6,2,0.7_1.2"},
    {"rollout_rs": "token_k2,token_k3,seq_max_k2,seq_max_k3", "rollout_rs_threshold": 0.2},
    {"rollout_rs": "seq_sum_k2,seq_sum_k3,seq_mean_k2,seq_mean_k3", "rollout_rs_threshold": "0.4,0.5,0.1,0.08"},
]


@pytest.mark.parametrize("settings", [{}, *WEIGHINGS, *REJECTIONS], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_weights_rejection_and_their_metrics_are_verls(settings, seed, no_padding):
    batch, settings = DenseBatch.random(seed, rows=24), SETTINGS | settings
    padded = batch.fields["old_log_probs"], batch.fields["rollout_log_probs"], batch.mask.long()
    weights, mask, metrics = compute_rollout_correction_and_rejection_mask(*padded, **settings)
    tokens = RaggedRows(nested([torch.ones(length) for length in batch.lengths]))
    found = correction(tokens, *map(tokens.flat, padded), settings)
    assert found.metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    assert found.mask.equal(tokens.flat(mask)) and found.mask.any()
    assert (found.mask.sum() < batch.mask.sum()) == bool(settings["rollout_rs"])
    torch.testing.assert_close(found.weights, weights and tokens.flat(weights.batch["rollout_is_weights"]))


def test_thresholds_that_verl_refuses_are_refused_by_groups_too(no_padding):
    tokens, ones = RaggedRows(nested([torch.ones(1), torch.ones(3)])), torch.ones(4)
    with pytest.raises(ValueError, match="lower <= upper"):
        correction(tokens, ones, ones, ones, SETTINGS | {"rollout_rs": "token_k1", "rollout_rs_threshold": "2_1"})


@pytest.mark.parametrize("estimator", ["grpo", "reinforce_plus_plus"])
def test_advantages_under_a_kl_penalty_and_rejection_are_verls(estimator, no_padding):
    overrides = "algorithm=opd_grpo", f"algorithm.adv_estimator={estimator}", "algorithm.force_on_policy_ratio=false"
    overrides += "algorithm.use_kl_in_reward=true", uneven.WEIGHTS, f"{CORRECTION}.rollout_rs=token_k1"
    overrides += (f"{CORRECTION}.rollout_rs_threshold=1.01",)
    algorithm, (data, keys) = config_with(*overrides).algorithm, uneven.rollouts([3, 40, 5, 3, 7, 1, 2, 9])
    data["ref_log_prob"] = nested([row.flip(0) - 0.2 for row in data["old_log_probs"].unbind()])
    ours, theirs = (AdaptiveKLController(0.1, 0.19, 10) for _ in range(2))
    fields, metrics = advantage_fields(data, keys, algorithm, training_loss(*overrides).spec, ours)

    padded = DataProto.from_dict(dict(data.exclude("uid").to_padded_tensor()), {"uid": data.get("uid").tolist()})
    padded.batch["token_level_scores"] = padded.batch["rm_scores"]
    padded, of_penalty = apply_kl_penalty(padded, theirs, algorithm.kl_penalty)
    padded, of_correction = compute_rollout_correction_and_add_to_batch(padded, algorithm.rollout_correction)
    expected = compute_advantage(padded, estimator, config=algorithm).batch
    assert set(fields.keys()) == {"advantages", "returns", "token_level_rewards", "response_mask", "rollout_is_weights"}
    tokens = RaggedRows(data["loss_mask"])
    for name, values in fields.items():
        torch.testing.assert_close(values.values(), tokens.flat(expected[name]), msg=name)
    assert metrics == pytest.approx(of_penalty | of_correction, abs=1e-4) and ours.value == pytest.approx(theirs.value)


def test_the_driver_finds_each_record_by_its_rows_id(no_padding):
    """The ranks report in another order than the batch has. One row has a hole, one no live token, and one is given."""
    data, keys = uneven.rollouts([3, 2, 1, 2])
    data["loss_mask"] = nested([torch.tensor(mask) for mask in ([1, 0, 1], [1, 1], [0], [1, 1])])
    data[batch_layout.GIVEN] = torch.tensor([[0], [0], [0], [1]])
    records = {0: [[-0.5, 1, 10], [-0.1, 3, 20]], 1: [[-0.9, 5, 30], [-0.3, 7, 40]], 3: [[-2, 9, 50], [-2, 9, 60]]}
    reports = [RankReport(records={keys[row]: torch.tensor(records[row]) for row in rows}) for rows in ([3, 1], [0])]
    spec = training_loss().spec
    batch = ScoredBatch(data, keys, reports, spec)
    assert (batch.tokens, batch.total_teacher_kl()) == (6, 210)
    assert list(vars(batch.position_kl()).values()) == [[0, 1, 2], [3, 7, 3]]
    samples = batch.samples("train", 4, uneven.TOKENIZER)
    assert {each.length: each.disagreement for each in samples} == {3: [1, None, 3], 2: [5, 7]}

    mask = torch.tensor([[1, 0, 1], [1, 1, 0], [0, 0, 0], [0, 0, 0]])
    trainer = torch.zeros(4, 3).masked_scatter(mask.bool(), torch.tensor([-0.5, -0.1, -0.9, -0.3]))
    sampler = data["rollout_log_probs"].to_padded_tensor(0)
    fields = {"old_log_probs": trainer, "rollout_log_probs": sampler, "response_mask": mask, "responses": mask}
    expected = calculate_debug_metrics(DataProto.from_dict(fields))
    expected |= compute_rollout_correction_and_rejection_mask(trainer, sampler, mask)[2]
    assert batch.sampler_mismatch_metrics() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("work", [uneven.metrics_on_driver, uneven.advantages_on_driver])
def test_the_drivers_memory_follows_the_tokens(work):
    """Padded, one tensor of floats would take 31 MiB."""
    lengths = [400] * 200 + [40_000]
    assert uneven.peak_bytes(work(lengths)) <= 2 * uneven.peak_bytes(work(uneven.evened(lengths)))


def test_a_token_loss_on_the_distributions_follows_the_tokens_and_is_in_the_estimate():
    lengths, loss = [20] * 100 + [4000], training_loss(uneven.TOKEN_LOSS, f"{LOSS}.topk={uneven.TOPK}")
    even, with_long_row = (
        uneven.peak_bytes(uneven.loss_in_worker(each, uneven.TOKEN_LOSS, with_head=False))
        for each in (uneven.evened(lengths), lengths)
    )
    assert with_long_row <= 2 * even  # padded, one distribution would take 100 MiB
    estimated = distributions_bytes(loss.spec.objective, sum(lengths))
    assert max(even, with_long_row) <= estimated <= 2 * even


def test_the_same_tokens_in_other_rows_give_the_same_token_loss():
    lengths, mean = [5] * 20 + [500], f"{ACTOR}.loss_agg_mode=token-mean"
    works = [uneven.loss_in_worker(each, uneven.TOKEN_LOSS, mean) for each in (uneven.evened(lengths), lengths)]
    torch.testing.assert_close(*(work() for work in works))
