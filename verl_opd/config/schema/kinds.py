"""What keys are made of: groups, kinds of text, and how a key's range is checked and put into words."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from verl_opd.config.wording import shown

_STRICT = ConfigDict(strict=True, allow_inf_nan=False)
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_NOUNS = {int: "a whole number", float: "a number", str: "text", dict: "a group of keys"}
ANY_NAME = "NAME"  # in a key's path, it stands for each entry of a group that the user names


class Group(BaseModel):
    """All of its keys are ours."""

    model_config = _STRICT | ConfigDict(extra="forbid", frozen=True)


class AmongVerls(Group):
    """Our keys in a group of verl's. The guards hold its other keys against verl's own."""

    model_config = ConfigDict(extra="ignore")


@dataclass(frozen=True)
class Form:
    """In `Annotated[str, ...]`: what a text must look like."""

    words: str
    accepts: Callable[[str], bool]
    names: tuple[str, ...] = ()
    may_be_secret: bool = False  # a message must not repeat it

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        def check(text: str) -> str:
            if not self.accepts(text):
                raise ValueError(f"must be {self.words}")
            return text

        return core_schema.no_info_after_validator_function(check, handler(source))


def function_name(*built_ins: str) -> Form:
    names = tuple(dict.fromkeys(built_ins))
    words = "file.py:function" + (f", module:function or one of {', '.join(names)}" if names else " or module:function")
    return Form(words, lambda text: text in names or ":" in text, names)


def _is_url(text: str) -> bool:
    return text.startswith(("http://", "https://")) and not {"@", "?"} & set(text)


Text = Annotated[str, Form("text", bool)]
Url = Annotated[str, Form("a URL that starts with http:// or https://, with no password or query", _is_url, (), True)]
EMPTY_LIST = Form("[]", lambda value: not value)
Automatic = Literal["auto"] | bool


class Range:
    """The values that one key takes."""

    def __init__(self, field: FieldInfo) -> None:
        self._type: Any = Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
        self._parts = list(_parts_of(field.annotation, field.metadata))
        default = field.get_default(call_default_factory=True)
        self.example = field.examples[0] if field.examples else default

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._type, config=_STRICT)

    def accepts(self, value: Any) -> bool:
        try:
            self._adapter.validate_python(value)
        except ValidationError:
            return False
        return True

    @property
    def names(self) -> list[str]:
        listed = (get_args(kind) if get_origin(kind) is Literal else _form(marks).names for kind, marks in self._parts)
        return [name for names in listed for name in names]

    @property
    def may_be_secret(self) -> bool:
        return any(_form(marks).may_be_secret for _, marks in self._parts)

    def __str__(self) -> str:
        choices = [shown(choice) for kind, _ in self._parts for choice in _choices(kind)]
        others = [_words(kind, marks) for kind, marks in self._parts if not _choices(kind)]
        listed = " or ".join(choices) if len(choices) < 3 else f"one of {', '.join(choices)}"
        return ", or ".join(filter(None, [listed, *others]))


def _parts_of(kind: Any, marks: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each member of a union, with its bounds and form."""
    if get_origin(kind) is Annotated:
        yield from _parts_of(get_args(kind)[0], [*marks, *get_args(kind)[1:]])
    elif get_origin(kind) in (Union, UnionType):
        yield from (part for member in get_args(kind) for part in _parts_of(member, marks))
    else:
        yield kind, marks


def _choices(kind: Any) -> tuple[Any, ...]:
    return (True, False) if kind is bool else get_args(kind) if get_origin(kind) is Literal else ()


def _form(marks: list[Any]) -> Form:
    return next((mark for mark in marks if isinstance(mark, Form)), Form("", bool))


def _words(kind: Any, marks: list[Any]) -> str:
    if kind is NoneType:
        return "null"
    noun = _form(marks).words or _NOUNS[get_origin(kind) or kind]
    bounds = {name: getattr(mark, name) for name in _BOUNDS for mark in marks if hasattr(mark, name)}
    if bounds.keys() == {"ge", "le"}:
        return f"{noun} from {bounds['ge']} to {bounds['le']}"
    limits = " and ".join(f"{_BOUNDS[name]} {bound}" for name, bound in bounds.items())
    return " ".join(filter(None, (noun, "of" if "ge" in bounds else "", limits)))


def group_in(field: FieldInfo) -> tuple[type[Group] | None, bool]:
    """The group that a field holds, and whether it holds one under each of the user's names."""
    is_named = get_origin(field.annotation) is dict
    kind: Any = get_args(field.annotation)[1] if is_named else field.annotation
    is_group = get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Group)
    return kind if is_group else None, is_named


def groups_of(group: type[Group], path: str = "") -> Iterator[tuple[str, type[Group]]]:
    """It, and all groups below it. Each path ends in a dot."""
    yield path, group
    for name, field in group.model_fields.items():
        inner, is_named = group_in(field)
        if inner:
            yield from groups_of(inner, f"{path}{name}.{ANY_NAME}." if is_named else f"{path}{name}.")


def direct_keys_of(group: type[Group]) -> Mapping[str, FieldInfo]:
    return {name: field for name, field in group.model_fields.items() if not group_in(field)[0]}
