"""Decides what the learning rate `auto` takes."""

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, Findings, Note, Rewrite
from verl_opd.config.wording import as_literal, shown

_RATE = f"{ACTOR}.optim.lr"
_FOR_A_DIVERGENCE, _VERLS = 1e-5, 1e-6


def _is_automatic(facts: Facts) -> bool:
    return bool(OmegaConf.select(facts.asked, _RATE) == "auto")


def rate_gets_a_stand_in(config: DictConfig, facts: Facts) -> Findings:
    """For the rules that come before the choice."""
    if not _is_automatic(facts):
        return
    yield Rewrite(_RATE, _VERLS, None)
    # The choice depends on what the folder holds, so a name with `${...}` must not depend on the choice.
    for key in ("trainer.experiment_name", "trainer.default_local_dir"):
        if (asked := OmegaConf.select(facts.asked, key)) != OmegaConf.select(config, key):
            yield Rewrite(key, as_literal(asked), None)


def rate_is_chosen(config: DictConfig, facts: Facts) -> Findings:
    if not _is_automatic(facts) or config.trainer.val_only:
        return
    if why := _why_verls(facts):
        yield Note("rate", f"verl's {_VERLS:g}: {why}")
    else:
        yield Rewrite(_RATE, _FOR_A_DIVERGENCE, None)


def _why_verls(facts: Facts) -> str | None:
    """A loss on the sampled token is noisier than a divergence, and needs a rate of its own."""
    objective = facts.objective
    if objective.has_policy_loss or objective.token_loss:
        return f"the objective has a {'policy' if objective.has_policy_loss else 'token'} loss"
    if not objective.divergence:
        return f"{LOSS}.loss_mode={shown(objective.loss_mode)} is not one of verl-opd's divergences"
    if not facts.origin:
        return "the checkpoint has no stored config" if facts.checkpoint else None
    # It was the default of earlier releases. To leave out a rate that was typed is a change.
    stored = dict(settings_of(facts.origin.config))
    was_left = stored.get(_RATE) == _VERLS and _RATE not in (stored.get("verl_opd.typed") or ())
    return "the checkpoint was trained with it" if was_left else None
