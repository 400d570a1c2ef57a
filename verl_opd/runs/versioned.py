"""Our small JSON files, which are replaced whole and carry a version."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from verl_opd.errors import UserError, first_line
from verl_opd.runs.folder import FORMAT_VERSION, check_format_version
from verl_opd.whole_file import replace_when_whole


class Damaged(UserError):
    """Unlike a file of a later version, which is sound."""


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_when_whole(path) as draft:
        draft.write_text(text)


def write_versioned(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, json.dumps({"version": FORMAT_VERSION, **content}, indent=1))


def read_versioned(path: Path, shape: Any, if_deleted: str) -> Any:
    """The file as the dataclass `shape`, or None if there is none. `if_deleted` says what deleting it would cost."""
    with suppress(FileNotFoundError, NotADirectoryError), blamed_for_damage(path, if_deleted):
        content = json.loads(path.read_bytes())
        check_format_version(content["version"], path)
        return msgspec.convert(content, shape)
    return None


@contextmanager
def blamed_for_damage(path: Path, if_deleted: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({first_line(error)}). Restore it, or delete it: {if_deleted}.") from None
