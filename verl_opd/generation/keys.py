"""What a stored answer is known by."""

import hashlib
import json
import os
import pkgutil
from dataclasses import dataclass
from typing import Any

from verl_opd.runs.fingerprint import fingerprint


@dataclass(frozen=True)
class Key:
    row: int  # so that each copy of a prompt gets an answer of its own
    read: bytes  # of the teacher, the tokens that it reads, and those at which it stops
    # Of all that a `prompt_fn` made them from. A random one gives other tokens each time, so this stands in.
    source: bytes = b""


def digest(*parts: Any) -> bytes:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()[:16]


def code_fingerprint(function: str) -> str | None:
    """Of the file that holds `file.py:function` or `module:function`."""
    source = function.rpartition(":" if ":" in function else ".")[0]
    file = source if source.endswith(".py") else getattr(pkgutil.resolve_name(source), "__file__", None)
    return fingerprint([os.path.expanduser(file or "")])
