"""Reads the functions that a config names, and tries each on a small made-up batch."""

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, Caution, Findings, Refusal, Rewrite
from verl_opd.config.objective import Objective, describe_objective, function_in, shared_options
from verl_opd.config.wording import shown
from verl_opd.errors import UserError
from verl_opd.objectives.slots import DIVERGENCE, SLOTS, TOKEN_LOSS, NamedFunction
from verl_opd.objectives.trial import try_function


def signatures_fit(config: DictConfig, facts: Facts) -> Findings:
    """The objective can then be described."""
    registered = facts.registered_loss = facts.registries.added_losses.get(
        config.distillation.distillation_loss.loss_mode
    )
    for slot in SLOTS:
        try:
            function = function_in(config, slot, registered)
        except UserError as error:
            yield Refusal(str(error))
            yield Rewrite(slot.key, "reverse_kl" if slot is DIVERGENCE else None, None)
            yield Rewrite(slot.options_key, {}, None)
            continue
        if OmegaConf.select(config, slot.options_key) and not (function or (slot is DIVERGENCE and registered)):
            yield Refusal(
                f"{slot.options_key} is set, but {slot.key}={shown(OmegaConf.select(config, slot.key))} takes none. "
                f"Set {slot.key} to a function, or remove the options."
            )


def objective_is_described(config: DictConfig, facts: Facts) -> Findings:
    facts.objective = describe_objective(config, facts.registered_loss)
    yield from ()


def settings_are_read(config: DictConfig, facts: Facts) -> Findings:
    objective, defaults = facts.objective, base_defaults()
    if not objective.token_loss and objective.token_loss_coef != defaults["algorithm"]["token_loss"]["coef"]:
        yield Caution(f"algorithm.token_loss.coef is not used, since {TOKEN_LOSS.key} is not set.")
    received = objective.divergence.function.options if objective.divergence else {}
    for name, value in shared_options(config).items():
        is_default = value == defaults["distillation"]["distillation_loss"][name]
        if objective.divergence and not is_default and received.get(name) != value:
            why = f"{DIVERGENCE.options_key}.{name} is set" if name in received else "it has no option of that name"
            text = f"{LOSS}.{name}={value} does not reach {objective.loss_mode}: {why}."
            is_by_default = facts.is_left_at(DIVERGENCE.key, "reverse_kl") and not facts.checkpoint
            yield Refusal(f"{text} Set {DIVERGENCE.key}=mixed_kl, or remove it.") if is_by_default else Caution(text)


def functions_work(config: DictConfig, facts: Facts) -> Findings:
    objective = facts.objective
    vocab_size = facts.student.summary.vocab_size if facts.student else 1024
    for function in objective.functions:
        for finding in try_function(
            function, min(_symbols(function, objective, vocab_size), vocab_size + 1), vocab_size
        ):
            yield Refusal(finding.text) if finding.is_fatal else Caution(finding.text)


def _symbols(function: NamedFunction, objective: Objective, vocab_size: int) -> int:
    """The width of the distributions that it is given."""
    if function.slot.takes_fields or not objective.divergence:
        return objective.topk + 1
    if objective.divergence.support == "full":
        return vocab_size
    return objective.topk + (objective.divergence.tail != "renormalize")


RULES = (settings_are_read, functions_work)
