"""SDPO's loss, and rows that a `prompt_fn` leaves to their rewards, against plain recomputations."""

import pytest
import torch
from verl.utils.tensordict_utils import get_tensordict

from tests.integration.test_own_functions import assert_loss, sampled
from tests.objectives.peer_values import INPUTS, SDPO
from tests.support import reference
from tests.support.batches import LONGEST, TOPK, DenseBatch, run_loss, training_loss
from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS, SUPPORT, TEACHER
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import nested
from verl_opd.integration.driver.reward_advantages import advantage_fields

WITH_REWARDS = ("algorithm=opd_grpo", f"{TEACHER}.prompt_fn=successful_sibling", f"{ACTOR}.loss_agg_mode=token-mean")
NO_TERM = "algorithm.teacher_advantage.enabled=false"


def objectives(batch):
    """By their overrides: a token's loss with a teacher. Without one, it is the policy loss on its reward."""
    (log_q, log_p), reward = sampled(batch), batch.fields["advantages"]
    ratio, gap = (log_q - log_q.detach()).exp(), (log_p - log_q).detach()
    q, p = batch.student_logits.double().softmax(-1), batch.teacher_logits.detach().double().softmax(-1)
    return -reward * ratio, {
        "data.seed=0": -(reward + gap) * ratio,
        f"{NO_TERM} {LOSS}.loss_mode=jsd": -reward * ratio + reference.divergence(q, p, "jsd", topk=TOPK),
        f"{NO_TERM} {LOSS}.loss_mode=k2": -reward * ratio + (log_p - log_q) ** 2 / 2,
        f"{NO_TERM} algorithm.token_loss.fn=sdar": -reward * ratio + (5 * gap).sigmoid() * (log_p - log_q),
        f"algorithm.token_advantage.fn={SUPPORT}/own_objectives.py:twice_the_gap": -2 * gap * ratio,
        f"{NO_TERM} algorithm.token_weight.fn={SUPPORT}/own_objectives.py:twice_the_gap": -2 * gap * reward * ratio,
    }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", range(6))
def test_a_row_without_a_teacher_learns_from_its_reward_alone(case, seed):
    batch = DenseBatch.random(seed)
    without, cases = objectives(batch)
    overrides, with_teacher = list(cases.items())[case]
    loss = training_loss(*WITH_REWARDS, *overrides.split())
    is_taught = torch.tensor([1, 0, 0, 0, 1, 1, 0, 1]).bool()[:, None]
    data = batch.as_nested(loss.spec, ["advantages"])
    data[batch_layout.TEACHER] = torch.where(is_taught, 0, batch_layout.NO_TEACHER)
    got = run_loss(loss, batch, data, ranks=2, micro_batch_size=2)
    assert_loss(got, torch.where(is_taught, with_teacher, without)[batch.mask].mean(), batch)
    assert loss.fault() is None


def test_sdpo_matches_trl():
    def widened(values):
        values = torch.tensor(values)
        return torch.cat([values, values.new_zeros(2, LONGEST - 3, *values.shape[2:])], dim=1)

    names = ("student_logits", "teacher_logits", "sampled", "mask")
    student, teacher, tokens, mask = (widened(INPUTS[name]) for name in names)
    old = widened(SDPO["old_student_logits"]).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    batch = DenseBatch([2, 2], [3, 3], mask.bool(), tokens, student.requires_grad_(), teacher.requires_grad_(), {})
    weight = (
        f"algorithm.token_weight.fn={SUPPORT}/own_objectives.py:clipped_ratio",
        "+algorithm.token_weight.options.is_clip=1.2",
    )
    loss = training_loss("recipe=sdpo", f"{LOSS}.topk=3", *weight, vocab_size=6)
    data = batch.as_nested(loss.spec, [])
    data[batch_layout.OLD_SYMBOL_LOG_PROBS] = batch.as_sequences(old)
    value, gradient, _ = run_loss(loss, batch, data, micro_batch_size=1)
    assert float(value) == pytest.approx(SDPO["loss"], abs=1e-6)
    torch.testing.assert_close(gradient[:, :3], torch.tensor(SDPO["gradient"]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("estimator", ["opd_grpo", "grpo", "dr_grpo", "rloo"])
def test_the_last_survivor_of_a_group_has_no_advantage(estimator):
    overrides = ("algorithm=opd_grpo", f"algorithm.adv_estimator={estimator}")
    rewards, masks = nested([torch.ones(1), torch.ones(1), torch.zeros(1)]), nested([torch.ones(1)] * 3)
    data = get_tensordict({"uid": ["a", "b", "b"], "rm_scores": rewards, "response_mask": masks})
    algorithm, spec = config_with(*overrides).algorithm, training_loss(*overrides).spec
    fields, _ = advantage_fields(data, ["a_1_0", "b_0_0", "b_1_0"], algorithm, spec, None)
    assert fields["advantages"].values().sign().tolist() == [0, 1, -1]
