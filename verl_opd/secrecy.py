"""Keeps keys and passwords out of whatever stores or shows a config."""

import os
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
_SHORTEST = 8  # a shorter value of a variable may stand in a setting by chance


def _exported_secrets() -> list[str]:
    return [value for name, value in os.environ.items() if _SECRET_NAME.fullmatch(name) and len(value) >= _SHORTEST]


def hide_secrets(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A copy. A secret is known by its key's name, or as the value of an environment variable with such a name."""
    exported = _exported_secrets()

    def hidden(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: hidden(each, f"{key}.{name}") for name, each in value.items()}
        if isinstance(value, list):
            return [hidden(each, key) for each in value]
        if not isinstance(value, str) or not value or "${" in value:  # a link only says where a secret is
            return value
        is_named = _SECRET_NAME.fullmatch(key.rpartition(".")[2]) and "headers_from_env." not in key
        return HIDDEN if is_named or any(each in value for each in exported) else _LOGIN.sub(HIDDEN, value)

    return dict(hidden(tree, ""))


def hide_in_text(text: str, settings: Mapping[str, Any]) -> str:
    """For a log that may quote a config. `settings` has its dotted keys."""
    named = [str(settings[key]) for key, value in hide_secrets(settings).items() if value == HIDDEN]
    for secret in sorted([*named, *_exported_secrets()], key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _LOGIN.sub(HIDDEN, text)
