"""When two prompts are the same one, for `prepare`'s split and `eval`'s statistics."""

import hashlib
import json
import pickle
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any


def prompt_key(messages: Iterable[Mapping[str, Any]], rest_of_task: Any = None) -> bytes:
    """Letter case and the amount of white space in a message do not count. All else does, pictures too."""
    plain = [{**message, "content": _plain(message.get("content"))} for message in messages]
    return _digest(_ENCODER.encode([plain, rest_of_task]).encode())


def _plain(content: Any) -> Any:
    if isinstance(content, str):
        return " ".join(unicodedata.normalize("NFC", content).casefold().split())
    if isinstance(content, list):
        return [
            part | {"text": _plain(part["text"])} if isinstance(part, dict) and "text" in part else part
            for part in content
        ]
    return content


def _stand_in(value: Any) -> Any:
    """For what JSON cannot hold. A tensor's pickle would hold its address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):  # a picture
        return [value.size, _digest(value.tobytes()).hex()]
    return _digest(value if isinstance(value, bytes) else pickle.dumps(value)).hex()


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()


_ENCODER = json.JSONEncoder(sort_keys=True, default=_stand_in)
