"""Finds a function that a config names."""

import functools
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any


@functools.cache
def load_function(name: str) -> Callable[..., Any]:
    """`package.module:function` or `path/to/file.py:function`."""
    source, _, attribute = name.rpartition(":")
    function = runpy.run_path(source)[attribute] if source.endswith(".py") else pkgutil.resolve_name(name)
    if not callable(function):
        raise TypeError(f"{name} is not a function")
    return function
