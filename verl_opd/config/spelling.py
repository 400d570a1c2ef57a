"""Finds the key that was meant."""

from collections.abc import Mapping
from typing import Any

from verl_opd.config.changes import settings_of
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.errors import nearest

TEACHERS = "distillation.teacher_models"


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    both = (name for name in second if isinstance(first.get(name), dict) and isinstance(second[name], dict))
    return {**first, **second, **{name: merged(first[name], second[name]) for name in both}}


def nearest_key(key: str, tree: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Also says whether `tree` holds all of it, and not only its start. Each teacher has the keys of the first one."""
    node: Any = tree
    path: list[str] = []
    for name in (names := key.split(".")):
        if not (isinstance(node, Mapping) and node):
            return ".".join([*path, *names[len(path) :]]), False  # such as a function's option
        if name not in node:
            known = [str(each) for each in node if each != "_target_"]
            close = nearest(name, known, cutoff=0.75)
            if not close and (moved := _by_last_name(names[-1], tree)):
                return moved, True
            if not (close := close or nearest(name, known)):
                return None, False
            name = close
        node = node[DEFAULT_NAME] if ".".join(path) == TEACHERS else node[name]
        path.append(name)
    return ".".join(path), True


def _by_last_name(name: str, tree: Mapping[str, Any]) -> str | None:
    found = [key for key, _ in settings_of(tree) if key.rpartition(".")[2] == name]
    return found[0] if len(found) == 1 else None
