"""verl's own modes give verl's own numbers, and verl's registries hold ours."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from verl.trainer.distillation.losses import distillation_ppo_loss, get_distillation_loss_fn
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY, get_adv_estimator_fn
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.config import DistillationLossConfig

from tests.support.batches import TOPK, DenseBatch, run_loss, training_loss
from tests.support.configs import config_with
from tests.support.runs import ACTOR, LOSS
from verl_opd.integration.batch.batch_layout import nested
from verl_opd.integration.driver.reward_advantages import advantage_fields


@pytest.mark.parametrize("rewards", [False, True])
@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean"])
@pytest.mark.parametrize("mode", ["k1", "kl", "k2", "k3", "abs", "forward_kl_topk"])
def test_the_same_loss_gradient_and_metrics_as_stock(mode, aggregation, rewards):
    keys = {"loss_mode": mode, "use_policy_gradient": mode in ("k1", "kl"), "use_task_rewards": rewards}
    keys |= {"loss_max_clamp": 3.0, "log_prob_min_clamp": -10.0, "distillation_loss_coef": 0.4 if rewards else 1.0}
    overrides = [f"{LOSS}.{key}={value}" for key, value in keys.items()]
    loss = training_loss(*overrides, "algorithm.adv_estimator=grpo", f"{ACTOR}.loss_agg_mode={aggregation}")
    batch = DenseBatch.random(0)
    data = batch.as_nested(loss.spec, ["advantages", "old_log_probs"])
    ours = run_loss(loss, batch, data)

    student, teacher = batch.student_logits.log_softmax(-1), batch.teacher_logits.detach().log_softmax(-1)
    top = (
        teacher.topk(TOPK)
        if mode == "forward_kl_topk"
        else (teacher.gather(-1, batch.responses[..., None]), batch.responses[..., None])
    )
    data["teacher_logprobs"], data["teacher_ids"] = map(batch.as_sequences, top)
    stock = {"config": replace(loss.actor_config), "data": data}
    stock["distillation_config"] = SimpleNamespace(distillation_loss=DistillationLossConfig(topk=TOPK, **keys))
    model_output = {"log_probs": batch.as_sequences(student.gather(-1, batch.responses[..., None])[..., 0])}
    if mode == "forward_kl_topk":
        logits = batch.as_sequences(batch.student_logits).values()[None]
        model_output |= {
            name: values[0] for name, values in distillation_ppo_loss(**stock, student_logits=logits).items()
        }
    value, metrics = distillation_ppo_loss(**stock, model_output=model_output)
    torch.testing.assert_close(ours[:2], (value.detach(), torch.autograd.grad(value, batch.student_logits)[0]))
    # Without rewards, stock still logs a policy loss that it then throws away.
    unused = {name for name in metrics if name.startswith("actor/") and not rewards}
    for name in set(metrics) - unused - {"distillation/overlap_token_advantage"}:
        theirs = metrics[name].aggregate() if hasattr(metrics[name], "aggregate") else metrics[name]
        assert ours[2][name] == pytest.approx(theirs, abs=1e-5), name


def test_our_modes_do_not_silently_become_forward_kl_without_a_preset():
    with pytest.raises(ValueError, match="algorithm=opd"):
        get_distillation_loss_fn("reverse_kl")(None, None, {"distillation_losses": torch.zeros(3)}, None)


def test_the_registered_estimators():
    rewards, mask = torch.tensor([[0.0, 1], [0, 0], [0, 1], [0, 1]]), torch.ones(4, 2)
    inputs = {"token_level_rewards": rewards, "response_mask": mask, "index": np.array(list("aabb"))}
    taught = {"teacher_log_probs": -mask, "old_log_probs": -3 * mask, "config": {"teacher_advantage": {"coef": 0.25}}}
    assert get_adv_estimator_fn("dr_grpo")(**inputs)[0][:, 0].tolist() == [0.5, -0.5, 0, 0]
    assert get_adv_estimator_fn("opd")(**inputs, **taught)[0][:, 0].tolist() == [0.5] * 4
    # The group of equal rewards still learns from the teacher.
    assert get_adv_estimator_fn("opd_grpo")(**inputs, **taught)[0][:, 0].tolist() == pytest.approx(
        [1.207, -0.207, 0.5, 0.5], abs=1e-3
    )
    with pytest.raises(ValueError, match="algorithm=opd_pg"):
        get_adv_estimator_fn("opd")(**inputs)


@pytest.mark.parametrize(("estimator", "size"), [("opd_grpo", 0.707), ("grpo", 0.707), ("dr_grpo", 0.5), ("rloo", 1.0)])
def test_an_episode_counts_once_in_its_group_however_many_outputs_it_has(estimator, size):
    overrides = ("algorithm=opd_grpo", f"algorithm.adv_estimator={estimator}")
    rewards = nested([torch.tensor([0.0, reward]) for reward in (1, 0, 1, 1)])
    masks = nested([torch.tensor(mask) for mask in ([1, 1], [1, 1], [0, 0], [1, 1])])  # the last output is masked out
    data = get_tensordict({"uid": ["u"] * 4, "rm_scores": rewards, "response_mask": masks})
    keys = ["u_0_0", "u_1_0", "u_0_2", "u_0_1"]
    fields, _ = advantage_fields(data, keys, config_with(*overrides).algorithm, training_loss(*overrides).spec, None)
    assert [float(row[0]) for row in fields["advantages"].unbind()] == pytest.approx([size, -size, 0, size], abs=1e-3)


@pytest.mark.parametrize("name", ["opd_grpo", "dr_grpo"])
def test_the_registered_estimator_is_the_one_that_runs(name, monkeypatch):
    registered = get_adv_estimator_fn(name)
    monkeypatch.setitem(ADV_ESTIMATOR_REGISTRY, name, lambda **inputs: (registered(**inputs)[0].sign() * 7,) * 2)
    rewards, masks = nested([torch.ones(1), torch.zeros(1)]), nested([torch.ones(1)] * 2)
    data = get_tensordict({"uid": ["u"] * 2, "rm_scores": rewards, "response_mask": masks})
    preset = f"algorithm={name}"
    fields, _ = advantage_fields(
        data, ["u_0_0", "u_1_0"], config_with(preset).algorithm, training_loss(preset).spec, None
    )
    assert fields["advantages"].values().tolist() == [7, -7]
