"""Makes the exported chat template render, with no options, as it did in training."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verl_opd.export.privacy import Privacy
from verl_opd.secrecy import HIDDEN

_DEFAULT, _OTHERS = "chat_template.jinja", "additional_chat_templates"
_OF_ONE_CALL = ("add_generation_prompt", "continue_final_message", "tokenize")


def set_template_defaults(draft: Path, options: dict[str, Any], privacy: Privacy) -> Iterator[str]:
    """`options` is `data.apply_chat_template_kwargs`. Yields the names of those that are too private to be written."""
    options = {name: value for name, value in options.items() if name not in _OF_ONE_CALL}
    named = {file.stem: file for file in draft.glob(f"{_OTHERS}/*.jinja")}
    if (chosen := options.pop("chat_template", None)) and chosen != "default":
        (draft / _DEFAULT).write_bytes(named[chosen].read_bytes() if chosen in named else chosen.encode())
    private = [name for name, value in options.items() if HIDDEN in repr(value) or privacy.leak_in(repr(value))]
    for file in filter(Path.exists, (draft / _DEFAULT, *named.values())):
        template = file.read_bytes().decode()
        read = [name for name in options if name.isidentifier() and re.search(rf"\b{name}\b", template)]
        yield from (name for name in read if name in private)
        # Jinja reads Python's literals, and drops the line break after a tag.
        lines = [
            f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {options[name]!r} %}}{{% endif %}}\n"
            for name in read
            if name not in private
        ]
        file.write_bytes("".join([*lines, template]).encode())
