"""Reads the functions that a config names, and tries each on a small made-up batch."""

from dataclasses import replace

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, LOSS, Caution, Findings, Refusal, Rewrite
from verl_opd.config.loop import loop_of
from verl_opd.config.objective import (
    Objective,
    describe_objective,
    divergence_slot_of,
    function_in,
    shared_options,
    teachers_divergence_in,
)
from verl_opd.config.teachers import configured_teachers
from verl_opd.config.wording import shown
from verl_opd.errors import UserError
from verl_opd.objectives.fields import ROW_SCOPE
from verl_opd.objectives.made_up import RunFacts
from verl_opd.objectives.slots import DIVERGENCE, SLOTS, TOKEN_LOSS, NamedFunction
from verl_opd.objectives.trial import try_function
from verl_opd.runs.states import RunState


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
        if slot.scope_key and not function and (scope := OmegaConf.select(config, slot.scope_key)) != ROW_SCOPE:
            yield Refusal(f"{slot.scope_key}={scope}, but {slot.key} is not set. Set it to a function.")


def teachers_divergences_fit(config: DictConfig, facts: Facts) -> Findings:
    for name, entry in configured_teachers(config.distillation).items():
        if not (entry.loss_mode or entry.options):
            continue
        slot = divergence_slot_of(name)
        try:
            if function_in(config, DIVERGENCE, facts.registered_loss):
                teachers_divergence_in(config, name)
                continue
            yield Refusal(
                f"{slot.key if entry.loss_mode else slot.options_key} changes the divergence for one teacher, but "
                f"{DIVERGENCE.key}={shown(OmegaConf.select(config, DIVERGENCE.key))} is none. Set that to reverse_kl."
            )
        except UserError as error:
            yield Refusal(str(error))
        yield from (Rewrite(key, None, None) for key in (slot.key, slot.options_key))


def objective_is_described(config: DictConfig, facts: Facts) -> Findings:
    facts.objective = describe_objective(config, facts.registered_loss)
    yield from ()


def settings_are_read(config: DictConfig, facts: Facts) -> Findings:
    objective, defaults = facts.objective, base_defaults()
    if not objective.token_loss and objective.token_loss_coef != defaults["algorithm"]["token_loss"]["coef"]:
        yield Caution(f"algorithm.token_loss.coef is not used, since {TOKEN_LOSS.key} is not set.")
    divergences = objective.divergences
    for name, value in shared_options(config).items():
        is_default = value == defaults["distillation"]["distillation_loss"][name]
        if divergences and not is_default and all(each.options.get(name) != value for each in divergences):
            is_set = name in divergences[0].options
            why = f"{DIVERGENCE.options_key}.{name} is set" if is_set else "it has no option of that name"
            text = f"{LOSS}.{name}={value} does not reach {objective.loss_mode}: {why}."
            is_by_default = facts.is_left_at(DIVERGENCE.key, "reverse_kl") and not facts.checkpoint
            yield Refusal(f"{text} Set {DIVERGENCE.key}=mixed_kl, or remove it.") if is_by_default else Caution(text)


def functions_work(config: DictConfig, facts: Facts) -> Findings:
    objective = facts.objective
    vocab_size = facts.student.summary.vocab_size if facts.student else 1024
    steps = config.trainer.total_training_steps or facts.steps_of_the_run(config) or RunFacts.steps
    run, resumed = RunFacts(max(2, config.actor_rollout_ref.rollout.n), steps, facts.column_values), RunState()
    if facts.checkpoint and objective.batch_functions:
        run = replace(run, steps_done=facts.checkpoint.step)
        resumed.load(facts.checkpoint.path)
    for function in objective.functions:
        symbols = min(_symbols(function, objective, vocab_size), vocab_size + 1)
        for finding in try_function(function, symbols, vocab_size, replace(run, state=resumed.functions.of(function))):
            yield Refusal(finding.text) if finding.is_fatal else Caution(finding.text)


def whole_batch_exists(config: DictConfig, facts: Facts) -> Findings:
    for function in facts.objective.batch_functions if (parts := loop_of(config).batches_per_step) > 1 else ():
        yield Refusal(
            f"{function.slot.scope_key}={function.scope} needs a step's whole batch before its first update, but "
            f"separate_async learns from it in {parts} parts as they arrive. Set {ACTOR}.ppo_mini_batch_size="
            f"{config.data.train_batch_size}, or trainer.v1.trainer_mode=colocate_async."
        )


def _symbols(function: NamedFunction, objective: Objective, vocab_size: int) -> int:
    """The width of the distributions that it is given."""
    if function.slot.takes_fields or not objective.divergence:
        return objective.topk + 1
    if objective.divergence.support == "full":
        return vocab_size
    return objective.topk + (objective.divergence.tail != "renormalize")


RULES = (settings_are_read, functions_work, whole_batch_exists)
