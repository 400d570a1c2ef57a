"""The learning rate that algorithm=opd takes. test_resume.py has it on a resume."""

import pytest

from tests.support.runs import ACTOR, LOSS, ROLLOUT

RATES = {
    "": 1e-5,
    f"{LOSS}.loss_mode=jsd {LOSS}.support=full": 1e-5,
    "actor_rollout_ref.model.lora_rank=4 trainer.v1.trainer_mode=colocate_async": 1e-5,
    f"{ACTOR}.optim.lr=3e-5": 3e-5,
    "algorithm.token_loss.fn=tests.support.own_objectives:clipped_ratio": 1e-6,
    f"{LOSS}.loss_mode=k3": 1e-6,
    f"{LOSS}.loss_mode=forward_kl_topk": 1e-6,
    f"{LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=true": 1e-6,
    f"{LOSS}.use_policy_gradient=true": 1e-6,
    f"algorithm.adv_estimator=grpo {ROLLOUT}.n=2": 1e-6,
    f"algorithm=opd_pg {ACTOR}.optim.lr=auto": 1e-6,
}


@pytest.mark.parametrize("overrides", RATES)
def test_only_a_divergence_alone_gets_a_higher_rate_than_verls(guard, overrides):
    guarded, rate = guard(*overrides.split()), RATES[overrides]
    assert guarded.config.actor_rollout_ref.actor.optim.lr == rate and f"learning rate {rate:g}" in guarded.plan
    assert ("rate       verl's 1e-06: " in guarded.plan) == (rate == 1e-6)
