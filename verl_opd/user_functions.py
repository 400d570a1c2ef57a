"""Finds a function that a config names."""

import functools
import os
import pkgutil
import runpy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from verl_opd.errors import nearest


@functools.cache
def _run_file(path: str) -> SimpleNamespace:
    """Once, however many of its functions are named."""
    return SimpleNamespace(**runpy.run_path(path))


def load_function(name: str) -> Callable[..., Any]:
    """`package.module:function` or `path/to/file.py:function`."""
    source, _, attribute = name.rpartition(":") if ":" in name else (name, "", "")
    is_file = source.endswith(".py")
    found: Any = _run_file(os.path.abspath(os.path.expanduser(source))) if is_file else pkgutil.resolve_name(source)
    for part in filter(None, attribute.split(".")):
        if not hasattr(found, part):
            guess = nearest(part, [other for other, value in vars(found).items() if callable(value)])
            raise LookupError(f"{source} has no function {part}" + (f"; the nearest is {guess}" if guess else ""))
        found = getattr(found, part)
    if not callable(found):
        raise TypeError(f"{name} is not a function")
    return found
