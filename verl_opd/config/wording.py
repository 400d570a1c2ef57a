"""Values and overrides as a message shows them."""

import re
import shlex
from typing import Any

_NEEDS_NO_QUOTES = re.compile(r"(?!(?i:null|true|false|inf|nan)$)(?:[A-Za-z/]|\.\.?/)[\w./@:+-]*", re.ASCII)


def shown(value: Any) -> str:
    """As one would type it on the command line."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def brief(value: Any, longest: int = 60) -> str:
    """Leaves out what does not fit a line of the plan, such as a chat template."""
    text = shown(value)
    return text if len(text) <= longest and text.isprintable() else "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_literal(text: str) -> str:
    """In a config, "${" would start an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def override(key: str, value: Any) -> str:
    """One word for a shell, from which Hydra reads this very value. Text from a file or a server may hold anything."""
    if not isinstance(value, str) or _NEEDS_NO_QUOTES.fullmatch(value):
        return shlex.quote(f"{key}={shown(value)}")
    quoted = re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + (found[2] and '\\"'), as_literal(value))
    if (word := f'{key}="{quoted}"').isprintable():
        return shlex.quote(word)
    # Bash's ANSI-C quoting, since a terminal must not be sent the characters themselves.
    escaped = re.sub(rb"[^ -~]|['\\]", lambda found: b"\\x%02x" % found[0][0], word.encode(errors="replace"))
    return f"$'{escaped.decode()}'"


def both_ends(text: str, characters: int) -> str:
    return text if len(text) <= 2 * characters else f"{text[:characters]} … {text[-characters:]}"
