"""Keeps keys and passwords out of whatever stores or shows a config."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
# A model's `eos_token` and the like are no secrets, and neither is the name of a variable, as in `api_key_env`.
_SECRET_NAME = re.compile(
    r"(?i)(?!.*(eos|bos|pad|unk|sep|cls|mask|stop|end|start|think|image|video|audio|special)_token$)"
    r"(.*[_.-])?(token|secret|password|passwd|credentials?|authorization|(api|access|secret|private)[_-]?key)"
)
_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def without_secrets(value: Any, key: str = "") -> Any:
    """A copy of a config's tree, or of the value of one key. A `${...}` only says where a secret is, and stays."""
    if isinstance(value, Mapping):
        return {name: without_secrets(each, f"{key}.{name}") for name, each in value.items()}
    if isinstance(value, list):
        return [without_secrets(each, key) for each in value]
    if not isinstance(value, str) or not value or "${" in value:
        return value
    is_secret = _SECRET_NAME.fullmatch(key) and "headers_from_env." not in key
    return HIDDEN if is_secret else _LOGIN.sub(HIDDEN, value)
