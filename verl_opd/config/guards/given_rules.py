"""Refuses given answers that nothing would learn from, and features that need every row to be a rollout."""

from omegaconf import DictConfig

from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, ROLLOUT, Caution, Findings, Refusal
from verl_opd.config.lookups import filters_groups, uses_critic
from verl_opd.config.wording import shown

_KEYS = "distillation.off_policy"


def share_has_an_effect(config: DictConfig, facts: Facts) -> Findings:
    keys, given = config.distillation.off_policy, given_answers_of(config, facts.objective)
    if not keys.share and (keys.steps is not None or keys.nll_coef):
        yield Refusal(
            f"{_KEYS}.steps={shown(keys.steps)} and nll_coef={keys.nll_coef:g} have no effect, since {_KEYS}.share=0. "
            f"Set {_KEYS}.share=1, or {_KEYS}.steps=null {_KEYS}.nll_coef=0."
        )
    if not given:
        return
    share, teachers = f"{_KEYS}.share={given.share:g}", [each for each in facts.teachers if each.weight]
    if not (given.are_taught or given.learn_untaught):
        yield Refusal(
            f"{share} has no effect: a given answer stays out of the policy loss, and this run has no other. "
            f"Set {_KEYS}.nll_coef=1" + (f", or {LOSS}.loss_mode=forward_kl." if teachers else ".")
        )
    elif not given.learn_untaught and teachers and all(map(facts.prompt_reads_rewards, teachers)):
        yield Refusal(
            f"{share} has no effect: a given answer has no group and no reward, so "
            f"prompt_fn={teachers[0].prompt_spec.prompt_fn} leaves it "
            f"without a teacher. Set {_KEYS}.nll_coef=1."
        )
    total = facts.steps_of_the_run(config)
    steps = min(filter(None, (given.steps, total)), default=None)
    if steps and given.share * (prompts := steps * config.data.train_batch_size) < 1:
        yield Refusal(
            f"{share} has no effect: of {prompts:,} prompts, that is less than one. Raise it, or set it to 0."
        )
    if given.steps and total and given.steps >= total:
        yield Caution(
            f"The run ends at step {total:,}, so it never comes to the switch at {_KEYS}.steps={given.steps}."
        )


def features_do_without_a_rollout(config: DictConfig, facts: Facts) -> Findings:
    if not (given := given_answers_of(config, facts.objective)):
        return
    policy_loss = config.actor_rollout_ref.actor.policy_loss.loss_mode
    conflicts = {
        f"{ACTOR}.policy_loss.loss_mode=vanilla": policy_loss == "bypass_mode"
        and "verl's policy loss bypass_mode fails on a micro-batch of those alone",
        "algorithm.adv_estimator=grpo critic.enable=false": uses_critic(config) and "a critic would learn no reward",
        "algorithm.filter_groups.enable=false": filters_groups(config)
        and "the filter would keep every one of them, and drop only the student's",
        f"{ROLLOUT}.enable_rollout_routing_replay=false": config.actor_rollout_ref.rollout.enable_rollout_routing_replay
        and "there are no routes to replay",
    }
    for remedy, why in conflicts.items():
        if why:
            yield Refusal(f"{_KEYS}.share={given.share:g} gives rows with no rollout, and {why}. Set {remedy}.")


RULES = (share_has_an_effect, features_do_without_a_rollout)
