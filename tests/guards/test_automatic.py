"""What algorithm=opd takes for the updates and the rate. test_resume.py has it on a resume."""

import pytest

from tests.support.runs import ACTOR, AUTO, LOSS, ROLLOUT
from verl_opd.config.spec import spec_of

CORRECTION = "algorithm.rollout_correction"
# The epochs and the rate, by what is set.
CHOICES = {
    "": (4, 1e-5),
    f"{LOSS}.loss_mode=jsd {LOSS}.support=full": (4, 1e-5),
    f"{ROLLOUT}.temperature=0.7 {ROLLOUT}.top_p=0.9": (4, 1e-5),
    "actor_rollout_ref.model.lora_rank=4 trainer.n_gpus_per_node=2": (4, 1e-5),
    f"{ROLLOUT}.agent.default_agent_loop=tool_agent": (4, 1e-5),
    f"{ACTOR}.ppo_epochs=2 {ACTOR}.optim.lr=1e-6": (2, 1e-6),
    f"{ACTOR}.ppo_mini_batch_size=4": (1, 1e-5),
    "trainer.v1.trainer_mode=colocate_async": (1, 1e-5),
    "trainer.v1.trainer_mode=separate_async": (1, 1e-5),
    "algorithm.force_on_policy_ratio=true": (1, 1e-5),
    f"{CORRECTION}.rollout_is=token": (1, 1e-5),
    f"{ROLLOUT}.logprobs_mode=raw_logits": (1, 1e-5),
    f"{ROLLOUT}.agent.default_agent_loop=mine {LOSS}.tail=sampled": (1, 1e-5),
    "distillation.off_policy.share=0.5 distillation.off_policy.response_key=data_source": (1, 1e-5),
    "algorithm.token_loss.fn=tests.support.own_objectives:clipped_ratio": (1, 1e-6),
    f"{LOSS}.loss_mode=k3": (1, 1e-6),
    f"{LOSS}.loss_mode=forward_kl_topk": (1, 1e-6),
    f"{LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=true": (1, 1e-6),
    f"{LOSS}.use_policy_gradient=true": (1, 1e-6),
    f"algorithm.adv_estimator=grpo {ROLLOUT}.n=2": (1, 1e-6),
}


@pytest.mark.parametrize("overrides", CHOICES)
def test_only_a_divergence_on_fresh_answers_gets_more_updates_and_a_higher_rate(guard, overrides):
    guarded = guard(*AUTO, *overrides.split())
    actor = guarded.config.actor_rollout_ref.actor
    assert (actor.ppo_epochs, actor.optim.lr) == CHOICES[overrides]
    assert "old pass   skipped" in guarded.plan
    assert (f"auto       {ACTOR}.ppo_epochs=1: " in guarded.plan) == (actor.ppo_epochs == 1)


def test_the_default_tail_is_corrected_for_the_drift(guard):
    guarded = guard(*AUTO)
    assert spec_of(guarded.config).tail_reads_sampler and guarded.config.actor_rollout_ref.rollout.calculate_log_probs
    assert "4 gradient steps" in guarded.plan
