"""The schema as Hydra's defaults and as a page of the manual. Run this module to write both."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from verl_opd.config.schema.keys import Settings
from verl_opd.config.schema.kinds import Group, Range, direct_keys_of, group_in, groups_of
from verl_opd.config.teachers import DEFAULT_NAME
from verl_opd.config.wording import shown
from verl_opd.paths import CONFIGS

_WRITTEN = "Written by `make keys` from verl_opd/config/schema/keys.py."
_INTRODUCTION = """\
These keys sit beside verl's, and need no `+`. They exist once a [preset](configuration.md#groups) is selected.
An unknown key in any of these groups is refused, and the message names the nearest one."""


def _yaml_of(group: type[Group], indent: str = "") -> Iterator[str]:
    for name, field in group.model_fields.items():
        inner, is_named = group_in(field)
        plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", (inner.__doc__ if inner else field.description) or "")
        yield from textwrap.wrap(plain, 120, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
        if not inner:
            yield f"{indent}{name}: {field.default if isinstance(field.default, str) else json.dumps(field.default)}"
            continue
        yield f"{indent}{name}:"
        if is_named:
            yield f"{indent}  {DEFAULT_NAME}:"
        yield from _yaml_of(inner, indent + "  " * (1 + is_named))


def _row(name: str, field: FieldInfo) -> str:
    cells = f"`{name}`", f"`{shown(field.default)}`", str(Range(field)), str(field.description).replace("|", r"\|")
    return f"| {' | '.join(cells)} |"


def _page() -> Iterator[str]:
    yield from ("# Keys", "", f"<!-- {_WRITTEN} -->", "", _INTRODUCTION)
    for path, group in groups_of(Settings):
        if keys := direct_keys_of(group):
            yield from ("", f"## `{path.rstrip('.')}`", "", *([group.__doc__, ""] if group.__doc__ else []))
            yield from ("| Key | Default | Takes | Meaning |", "|---|---|---|---|")
            yield from (_row(name, field) for name, field in keys.items())


def rendered_files() -> dict[Path, str]:
    """By their places in a checkout."""
    defaults = ("# @package _global_", f"# {_WRITTEN}", *_yaml_of(Settings))
    files = {CONFIGS / "opd_parts" / "keys.yaml": defaults, CONFIGS.parent / "docs/reference/keys.md": tuple(_page())}
    return {path: "\n".join(lines) + "\n" for path, lines in files.items()}


if __name__ == "__main__":
    for path, text in rendered_files().items():
        path.write_text(text, encoding="utf-8")
