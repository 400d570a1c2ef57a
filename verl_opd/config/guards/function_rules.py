"""Reads the functions that a config names, and tries each on a small made-up batch."""

from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from verl_opd.config.guards.defaults import base_defaults
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import LOSS, Caution, Findings, Refusal, Rewrite, shown
from verl_opd.config.objective import Objective, describe_objective, function_in, shared_options
from verl_opd.errors import UserError
from verl_opd.objectives.fields import FIELDS, made_up_fields
from verl_opd.objectives.slots import DIVERGENCE, SLOTS, TOKEN_LOSS, NamedFunction
from verl_opd.objectives.watched import WatchedFunction

_SHORT_ROW = (slice(1, 2), slice(5))  # of the made-up batch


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
            yield Caution(f"{LOSS}.{name}={value} does not reach {objective.loss_mode}: {why}.")


def functions_work(config: DictConfig, facts: Facts) -> Findings:
    objective = facts.objective
    vocab_size = facts.student.summary.vocab_size if facts.student else 1024
    for function in objective.functions:
        with torch.enable_grad():
            yield from _try(function, min(_symbols(function, objective, vocab_size), vocab_size + 1), vocab_size)


def _symbols(function: NamedFunction, objective: Objective, vocab_size: int) -> int:
    """The width of the distributions that it is given."""
    if function.slot.takes_fields or not objective.divergence:
        return objective.topk + 1
    if objective.divergence.support == "full":
        return vocab_size
    return objective.topk + (objective.divergence.tail != "renormalize")


def _try(function: NamedFunction, symbols: int, vocab_size: int) -> Findings:
    watched, fields = WatchedFunction(str(function), function.load()), made_up_fields(symbols, vocab_size, 0.0)
    result, mask = _result(watched, function, fields), fields["mask"]
    if result.requires_grad:
        result.sum().backward()
    if watched.failure or (watched.fault() and not result[mask].any()):
        yield Refusal(f"On a made-up batch, {watched.fault()}")
        return
    if fault := watched.fault():  # real values may stay within its domain
        yield Caution(f"On a made-up batch, {fault}")

    row = {name: _short_row(values) for name, values in fields.items()}
    alone = _result(watched, function, row)
    if watched.failure:
        yield Refusal(f"On a made-up batch of one row, {watched.fault()}")
        return
    if not torch.allclose(alone, result[_SHORT_ROW], rtol=1e-3, atol=1e-4):
        yield Caution(
            f"{function} is random, or its result for a row depends on the other rows or on the padding. "
            "It will then change with the split into micro-batches. Reduce along the last dimension, and count by mask."
        )
    if function.slot.has_gradient and not watched.gave_gradient:
        _result(watched, function, fields | {"progress": 1.0})  # it may only set in later
        if not watched.gave_gradient:
            trained = " or ".join(name for name, field in FIELDS.items() if field.has_gradient)
            yield Refusal(
                f"{function} has no gradient, so it would teach nothing. "
                f"Compute it from {trained if function.slot.takes_fields else 'student'}, without detach() or no_grad."
            )


def _short_row(values: Any) -> Any:
    return values[_SHORT_ROW[: values.dim()]] if isinstance(values, Tensor) else values


def _result(watched: WatchedFunction, function: NamedFunction, fields: dict[str, Any]) -> Tensor:
    mask = fields["mask"]
    with torch.set_grad_enabled(function.slot.has_gradient):
        if function.slot.takes_fields:
            return watched.of_fields([fields[name] for name in function.fields], mask)
        values = watched.of_distributions(fields["student_dist"][mask], fields["teacher_dist"][mask])
        return watched.finite(values.new_zeros(mask.shape).masked_scatter(mask, values), mask)


RULES = (settings_are_read, functions_work)
