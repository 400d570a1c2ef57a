"""Decides what `auto` takes for the updates on a batch and for the learning rate."""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.given import given_answers_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, Findings, Note, Rewrite
from verl_opd.config.guards.sampler_rules import custom_loop, reports_what_it_samples
from verl_opd.config.objective import Objective
from verl_opd.config.passes import corrects_rollouts, mini_batches_per_step, samples_are_stale_at_first
from verl_opd.config.wording import as_literal, shown
from verl_opd.core.sampled_tail import SAMPLED_TAIL
from verl_opd.objectives.needs import Input

_EPOCHS, _RATE = f"{ACTOR}.ppo_epochs", f"{ACTOR}.optim.lr"
_FOR_A_DIVERGENCE, _VERLS = {_EPOCHS: 4, _RATE: 1e-5}, {_EPOCHS: 1, _RATE: 1e-6}


def _left_at_auto(facts: Facts) -> list[str]:
    return [key for key in _VERLS if OmegaConf.select(facts.asked, key) == "auto"]


def auto_gets_a_stand_in(config: DictConfig, facts: Facts) -> Findings:
    """For the rules that come before the choice."""
    yield from (Rewrite(key, _VERLS[key], None) for key in _left_at_auto(facts))
    # The choice depends on what the folder holds, so a name with `${...}` must not depend on the choice.
    for key in ("trainer.experiment_name", "trainer.default_local_dir"):
        if (asked := OmegaConf.select(facts.asked, key)) != OmegaConf.select(config, key):
            yield Rewrite(key, as_literal(asked), None)


def auto_is_chosen(config: DictConfig, facts: Facts) -> Findings:
    objections = {_EPOCHS: _against_epochs(config, facts), _RATE: _other_terms(facts.objective)}
    for key in _left_at_auto(facts):
        is_kept = _is_the_checkpoints(key, facts)
        why = "the checkpoint was trained with it" if is_kept else next(objections[key], None)
        value = (_VERLS if why else _FOR_A_DIVERGENCE)[key]
        yield Rewrite(key, value, None)
        if not config.trainer.val_only:
            yield Note("auto", f"{key}={shown(value)}" + (f": {why}" if why else ""))


def _is_the_checkpoints(key: str, facts: Facts) -> bool:
    """Earlier releases had verl's defaults. A value that was typed is not kept: leaving it out is a change."""
    if not facts.origin:
        return facts.checkpoint is not None
    stored: dict[str, Any] = dict(settings_of(facts.origin.config))
    return stored.get(key) == _VERLS[key] and key not in (stored.get("verl_opd.typed") or ())


def _other_terms(objective: Objective) -> Iterator[str]:
    """Those on the sampled token are noisier, and need a rate and clipping of their own."""
    if objective.has_policy_loss:
        yield "the objective has a policy loss"
    if objective.token_loss:
        yield "the objective has a token loss"
    if not objective.divergence:
        yield f"{LOSS}.loss_mode={shown(objective.loss_mode)} is not one of verl-opd's divergences"


def _against_epochs(config: DictConfig, facts: Facts) -> Iterator[str]:
    """They pay where an update is cheap beside the sampling that it waits for, and change nothing else."""
    objective, rollout = facts.objective, config.actor_rollout_ref.rollout
    yield from _other_terms(objective)
    if mini_batches_per_step(config) > 1:
        yield f"{ACTOR}.ppo_mini_batch_size already makes several updates"
    if given_answers_of(config, objective):
        yield "given answers take no sampling"
    if samples_are_stale_at_first(config):
        yield "the answers are stale at the first update already"
    if config.algorithm.force_on_policy_ratio is True:
        yield "algorithm.force_on_policy_ratio=true needs one update"
    if objective.need_of(Input.OLD_LOG_PROBS) or corrects_rollouts(config):
        yield "more would add the old-log-prob pass"
    is_sampled = config.distillation.distillation_loss.tail == SAMPLED_TAIL
    if not reports_what_it_samples(rollout) or (is_sampled and custom_loop(config, facts)):
        yield "with more, the sampled tail would need log-probs that the rollouts may not give"
