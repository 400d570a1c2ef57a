"""The kinds of seam, and how to see that each holds."""

import ast
import re
from dataclasses import dataclass
from typing import Protocol

from verl_opd.integration.contract.patterns import occurrences
from verl_opd.integration.contract.source import Definition, Tree

FSDP_DEFAULTS, MEGATRON_DEFAULTS = "_generated_ppo_trainer.yaml", "_generated_ppo_megatron_trainer.yaml"
_RECEIVERS = ("self", "cls")


class Seam(Protocol):
    def breach(self, tree: Tree) -> str | None:
        """What is wrong, with the seam's name. None if it holds."""


@dataclass(frozen=True)
class Name:
    """Something that we import, call, override or replace."""

    module: str
    name: str  # a global, or `Class.member`
    # Those that we pass or are passed. The ones before `*` keep their places. verl may add optional ones.
    parameters: tuple[str, ...] | None = None

    def breach(self, tree: Tree) -> str | None:
        if not tree.module(self.module):
            return _unreadable(self.module, tree)
        if not (found := tree.find(self.module, self.name)):
            return f"{self.module}.{self.name} is missing"
        if self.parameters is None or not isinstance(found.node, ast.FunctionDef | ast.AsyncFunctionDef):
            return None
        misfit = _misfit(self.parameters, found.node.args)
        return misfit and f"{self.module}.{self.name} {misfit}"


@dataclass(frozen=True)
class Habit:
    """Something that verl's code does. `pattern` is in the form of `patterns`."""

    module: str
    pattern: str
    does: str  # completes "by which it ..."
    within: str | None = None  # a function, if the same code stands elsewhere in the module too

    def breach(self, tree: Tree) -> str | None:
        if not (module := tree.module(self.module)):
            return _unreadable(self.module, tree)
        scope = tree.find(self.module, self.within) if self.within else Definition(module, module.node)
        if scope and any(occurrences(self.pattern, scope)):
            return None
        place = f"{self.module}.{self.within}" if self.within else self.module
        return f"{place} has no `{self.pattern}`, by which it {self.does}"


@dataclass(frozen=True)
class Key:
    """A key of verl's config that we read, or set for verl to read."""

    key: str
    file: str = FSDP_DEFAULTS

    def breach(self, tree: Tree) -> str | None:
        if (group := tree.defaults(self.file)) is None:
            return f"verl/trainer/config/{self.file} is missing or unreadable"
        for part in self.key.split("."):
            if not (isinstance(group, dict) and part in group):
                return f"the config key {self.key} is missing"
            group = group[part]
        return None


@dataclass(frozen=True)
class Either:
    """Trees differ here, and the adapter takes whichever it finds."""

    first: Seam
    second: Seam

    def breach(self, tree: Tree) -> str | None:
        if (first := self.first.breach(tree)) and (second := self.second.breach(tree)):
            return f"{first}, and {second}"
        return None


def names(place: str, listed: str) -> list[Name]:
    """`place` is `module` or `module:Class`. `listed` is such as `CONSTANT function(first, *, keyword)`."""
    module, _, owner = place.partition(":")
    return [
        Name(module, f"{owner}.{name}" if owner else name, tuple(re.findall(r"\w+|\*", call)) if call else None)
        for name, call in re.findall(r"([\w.]+)(\([^)]*\))?", listed)
    ]


def habits(module: str, patterns: dict[str, str]) -> list[Habit]:
    return [Habit(module, pattern, does) for pattern, does in patterns.items()]


def _unreadable(module: str, tree: Tree) -> str:
    return f"the module {module} {'cannot be read as Python' if tree.path_of(module) else 'is missing'}"


def _misfit(ours: tuple[str, ...], verls: ast.arguments) -> str | None:
    positional = [each.arg for each in (*verls.posonlyargs, *verls.args) if each.arg not in _RECEIVERS]
    by_keyword = [each.arg for each in verls.kwonlyargs]
    placed = ours[: ours.index("*")] if "*" in ours else ours
    for place, name in enumerate(placed):
        if positional[place : place + 1] != [name] and not (verls.vararg and place >= len(positional)):
            return f"does not take {name} as its parameter {place + 1}"
    for name in ours[len(placed) + 1 :]:
        if name not in positional + by_keyword and not verls.kwarg:
            return f"has no parameter {name}"
    required = positional[: len(positional) - len(verls.defaults)]
    required += [name for name, default in zip(by_keyword, verls.kw_defaults, strict=True) if default is None]
    return next((f"requires a parameter {name} that we do not know" for name in required if name not in ours), None)
