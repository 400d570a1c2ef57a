"""Failures that the user can act on. They are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(Exception):
    """Bad input, or an outside service that failed. The message names the cause and the remedy."""


def nearest(name: Any, choices: Iterable[Any], cutoff: float = 0.5) -> str | None:
    return next(iter(difflib.get_close_matches(str(name), list(map(str, choices)), n=1, cutoff=cutoff)), None)


def first_line(error: BaseException) -> str:
    while error.__cause__ and type(error).__module__.startswith("hydra"):
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def original_error(error: BaseException) -> BaseException:
    """Ray's copy of an exception has the remote traceback for its message."""
    while hasattr(error, "cause"):
        error = error.cause
    return error


def printable(text: Any) -> str:
    """Users' text for one line of a terminal, which would obey its control characters."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
