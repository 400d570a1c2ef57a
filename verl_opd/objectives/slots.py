"""The four places where a config can name a function, and what a function's signature says about it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from verl_opd import objectives
from verl_opd.errors import UserError, first_line, nearest
from verl_opd.objectives.fields import FIELDS
from verl_opd.objectives.needs import Need
from verl_opd.user_functions import load_function

_DISTRIBUTIONS = ("student", "teacher")


@dataclass(frozen=True)
class Slot:
    key: str
    takes_fields: bool  # otherwise the two distributions
    has_gradient: bool

    @property
    def options_key(self) -> str:
        return f"{self.key.rpartition('.')[0]}.options"

    @property
    def built_ins(self) -> list[str]:
        def takes_fields(name: str) -> bool:
            return tuple(inspect.signature(getattr(objectives, name)).parameters)[:2] != _DISTRIBUTIONS

        return [name for name in objectives.__all__ if takes_fields(name) == self.takes_fields]


DIVERGENCE = Slot("distillation.distillation_loss.loss_mode", takes_fields=False, has_gradient=True)
TOKEN_ADVANTAGE = Slot("algorithm.token_advantage.fn", takes_fields=True, has_gradient=False)
TOKEN_WEIGHT = Slot("algorithm.token_weight.fn", takes_fields=True, has_gradient=False)
TOKEN_LOSS = Slot("algorithm.token_loss.fn", takes_fields=True, has_gradient=True)
SLOTS = (DIVERGENCE, TOKEN_ADVANTAGE, TOKEN_WEIGHT, TOKEN_LOSS)


@dataclass(frozen=True)
class NamedFunction:
    """It travels between processes by name, and each loads it for itself."""

    slot: Slot
    name: str
    fields: tuple[str, ...]  # none for a divergence
    options: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.slot.key}={self.name}"

    def load(self) -> Callable[..., Any]:
        return partial(_load(self.slot, self.name), **self.options)

    @property
    def needs(self) -> list[Need]:
        return [
            Need(needed, f"the field {field} of {self}", f"{self.slot.key} to a function that does not read {field}")
            for field in self.fields
            for needed in FIELDS[field].needs
        ]


def read_function(slot: Slot, name: str, options: Mapping[str, Any], shared: Mapping[str, Any]) -> NamedFunction:
    """`shared` holds keys that reach the function only if it has an option of their name."""
    who, function = f"{slot.key}={name}", _load(slot, name)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise UserError(f"{who} has no signature to read. Call it from a Python function, and name that.") from None
    if starred := [each.name for each in parameters if each.kind is each.VAR_POSITIONAL]:
        raise UserError(f"{who} takes *{starred[0]}, which names nothing. Give it one parameter for each input.")
    inputs = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if slot.takes_fields:
        _check_fields(who, inputs)
    else:
        _check_distributions(who, [each.name for each in inputs])
    keywords = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
    given = {key: value for key, value in shared.items() if key in keywords} | dict(options)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    for option in given:
        if option not in keywords and not takes_any:
            guess = nearest(option, keywords)
            known = f"Its options are {', '.join(keywords)}." if keywords else "Options are the parameters after a `*`."
            remedy = f"Did you mean {slot.options_key}.{guess}?" if guess else f"Remove it. {known}"
            raise UserError(f"{who} has no option {option}, which {slot.options_key} sets. {remedy}")
    for option, parameter in keywords.items():
        if option not in given and parameter.default is parameter.empty:
            as_field = f", or put it before the `*` to get the field {option}" if option in FIELDS else ""
            raise UserError(f"{who} needs its option {option}. Add +{slot.options_key}.{option}=VALUE{as_field}.")
    return NamedFunction(slot, name, tuple(each.name for each in inputs) if slot.takes_fields else (), given)


def _load(slot: Slot, name: str) -> Callable[..., Any]:
    try:
        return load_function(f"{objectives.__name__}:{name}" if name in objectives.__all__ else name)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{slot.key}={name} cannot be loaded ({type(error).__name__}: {first_line(error)}). "
            "Set it to file.py:function or module:function, where every node can read it."
        ) from None


def _check_fields(who: str, inputs: list[inspect.Parameter]) -> None:
    for parameter in inputs:
        if parameter.name in FIELDS:
            continue
        remedy = f"The fields are {', '.join(FIELDS)}."
        if parameter.default is not parameter.empty:
            remedy = f"To make it an option, put a `*` before it: def f(..., *, {parameter})."
        elif tuple(each.name for each in inputs) == _DISTRIBUTIONS:
            remedy = f"A divergence belongs in {DIVERGENCE.key}. Or name student_dist and teacher_dist."
        elif guess := nearest(parameter.name, FIELDS):
            remedy = f"Did you mean {guess}? {remedy}"
        raise UserError(f"{who} names {parameter.name}, which is not a field. {remedy}")


def _check_distributions(who: str, names: list[str]) -> None:
    wanted = f"{who} takes ({', '.join(names)}), but a divergence takes (student, teacher)"
    if any(name in FIELDS and not name.endswith("_dist") for name in names):
        raise UserError(f"{wanted}. A function of fields belongs in {TOKEN_LOSS.key} or {TOKEN_ADVANTAGE.key}.")
    if len(names) != len(_DISTRIBUTIONS):
        raise UserError(f"{wanted}. Put any options after a `*`.")
    if "teacher" in names[0] or "student" in names[1]:
        raise UserError(f"{wanted}, in that order. Swap the parameters.")
