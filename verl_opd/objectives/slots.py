"""The four places where a config can name a function, and what a function's signature says about it."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from verl_opd import objectives
from verl_opd.errors import UserError, first_line, nearest
from verl_opd.objectives.fields import BATCH_SCOPE, FIELDS, ROW_SCOPE, SCHEDULE, Field, find_field
from verl_opd.objectives.needs import Input, Need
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
    def scope_key(self) -> str | None:
        """A function of the whole batch runs before the update, and so can have no gradient."""
        return None if self.has_gradient else f"{self.key.rpartition('.')[0]}.scope"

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
    fields: Mapping[str, Field]  # by its parameters' names, in their order; of a divergence, those after the first two
    options: Mapping[str, Any]
    scope: str = ROW_SCOPE

    def __str__(self) -> str:
        return f"{self.slot.key}={self.name}"

    def load(self) -> Callable[..., Any]:
        return partial(_load(self.slot, self.name), **self.options)

    def reads(self, *kinds: str) -> bool:
        """With or without a suffix."""
        return any(field.kind in kinds for field in self.fields.values())

    @property
    def needs(self) -> list[Need]:
        return list(self._needs())

    def _needs(self) -> Iterator[Need]:
        for name, field in self.fields.items():
            is_before_update = self.scope == BATCH_SCOPE and field.kind in ("log_prob", "entropy")
            by, instead = f"the field {name} of {self}", f"{self.slot.key} to a function that does not read {name}"
            for needed in (Input.OLD_LOG_PROBS,) if is_before_update else field.needs:
                yield Need(needed, by, instead, field.teacher)

    def is_applied(self, teachers: Collection[str], is_given: bool) -> bool:
        """To a row with these teachers. It sees no row that lacks one of its fields."""
        if is_given and (self.slot is TOKEN_ADVANTAGE or self.reads("reward", "group_rewards")):
            return False
        taught = (field for field in self.fields.values() if Input.TEACHER_SCORES in field.needs)
        return all(field.teacher in teachers if field.teacher else teachers for field in taught)


def read_function(
    slot: Slot,
    name: str,
    options: Mapping[str, Any],
    shared: Mapping[str, Any],
    scope: str = ROW_SCOPE,
    teachers: Collection[str] = (),
    loaded: Callable[..., Any] | None = None,
) -> NamedFunction:
    """`shared` holds keys that reach the function only if it has an option of their name."""
    who, function = f"{slot.key}={name}", loaded or _load(slot, name)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        raise UserError(f"{who} has no signature to read. Call it from a Python function, and name that.") from None
    if starred := [each.name for each in parameters if each.kind is each.VAR_POSITIONAL]:
        raise UserError(f"{who} takes *{starred[0]}, which names nothing. Give it one parameter for each input.")
    inputs = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if not slot.takes_fields:
        _check_distributions(who, [each.name for each in inputs])
        inputs = inputs[len(_DISTRIBUTIONS) :]
    fields = {each.name: _field_for(who, each, inputs, teachers) for each in inputs}
    _check_scope(who, slot, scope, fields)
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
    return NamedFunction(slot, name, fields, given, scope)


def _load(slot: Slot, name: str) -> Callable[..., Any]:
    try:
        return load_function(f"{objectives.__name__}:{name}" if name in objectives.__all__ else name)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{slot.key}={name} cannot be loaded ({type(error).__name__}: {first_line(error)}). "
            "Set it to file.py:function or module:function, where every node can read it."
        ) from None


def _field_for(
    who: str, parameter: inspect.Parameter, inputs: list[inspect.Parameter], teachers: Collection[str]
) -> Field:
    name, field = parameter.name, find_field(parameter.name)
    has_default = parameter.default is not parameter.empty
    if field and (name in FIELDS or (not has_default and field.teacher in (None, *teachers))):
        return field
    if field and field.teacher and not has_default:
        guess = nearest(field.teacher, teachers)
        remedy = (
            f"Did you mean {field.kind}_{guess}?" if guess else f"The teachers are {', '.join(teachers) or 'none'}."
        )
        raise UserError(f"{who} names {name}, but distillation.teacher_models has no teacher {field.teacher}. {remedy}")
    remedy = f"The fields are {', '.join(FIELDS)}, and row_NAME for a column of the data."
    if has_default:
        remedy = f"To make it an option, put a `*` before it: def f(..., *, {parameter})."
    elif tuple(each.name for each in inputs[:2]) == _DISTRIBUTIONS:
        remedy = f"A divergence belongs in {DIVERGENCE.key}. Or name student_dist and teacher_dist."
    elif guess := nearest(name, FIELDS):
        remedy = f"Did you mean {guess}? {remedy}"
    raise UserError(f"{who} names {name}, which is not a field. {remedy}")


def _check_scope(who: str, slot: Slot, scope: str, fields: Mapping[str, Field]) -> None:
    for name in (name for name, field in fields.items() if field.only_scope not in (None, scope)):
        if scope == BATCH_SCOPE:
            raise UserError(
                f"{who} names {name}, whose topk + 1 numbers a token are too many to gather for a whole batch. "
                f"Read divergence or teacher_entropy in its place, or set {slot.scope_key}={ROW_SCOPE}."
            )
        move = "Set" if slot.scope_key else f"Move what reads it to {TOKEN_WEIGHT.key}, and set"
        raise UserError(
            f"{who} names {name}, which only a function of the whole batch gets. "
            f"{move} {slot.scope_key or TOKEN_WEIGHT.scope_key}={BATCH_SCOPE}."
        )


def _check_distributions(who: str, names: list[str]) -> None:
    wanted = f"{who} takes ({', '.join(names)}), but a divergence takes (student, teacher)"
    own, further = names[: len(_DISTRIBUTIONS)], set(names[len(_DISTRIBUTIONS) :]) - set(SCHEDULE)
    if any(name in FIELDS and not name.endswith("_dist") for name in (*own, *further)):
        raise UserError(
            f"{wanted}, and then only {' or '.join(SCHEDULE)}. "
            f"A function of fields belongs in {TOKEN_LOSS.key} or {TOKEN_ADVANTAGE.key}."
        )
    if further or len(own) != len(_DISTRIBUTIONS):
        raise UserError(f"{wanted}. Put any options after a `*`.")
    if "teacher" in names[0] or "student" in names[1]:
        raise UserError(f"{wanted}, in that order. Swap the parameters.")
