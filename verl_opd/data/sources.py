"""Chooses the reader for an input."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from verl_opd.data.arrow_file import read_arrow, read_parquet
from verl_opd.data.delimited import read_delimited
from verl_opd.data.json_file import read_json
from verl_opd.data.records import Columns, Record
from verl_opd.data.text_file import read_prompt_lines
from verl_opd.errors import UserError

_Reader = Callable[[Path, Columns], Iterator[Record]]
_TEXT_READERS: dict[str, _Reader] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_prompt_lines,
}
_BINARY_READERS: dict[str, _Reader] = {".parquet": read_parquet, ".arrow": read_arrow, ".feather": read_arrow}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_records(source: str, columns: Columns, split: str | None, subset: str | None) -> Iterator[Record]:
    path = Path(source).expanduser()
    reader = _reader_for(path.name.lower())
    if not source or not (path.exists() or (reader is None and _HUB_NAME.fullmatch(source))):
        raise UserError(f"There is no file or folder {source!r}. Check the path; a Hub data set is written OWNER/NAME.")
    if path.is_dir() or not path.exists():
        # `datasets` takes seconds to import, which a plain file should not pay.
        from verl_opd.data.hub import read_data_set

        return read_data_set(str(path), columns, split, subset)
    if reader is None:
        raise UserError(
            f"Cannot tell the format of {path} from its name. Save or rename it as one of "
            f"{', '.join(_BINARY_READERS | _TEXT_READERS)}; .txt means one prompt a line."
        )
    if split is not None or subset is not None:
        raise UserError(f"--split and --subset choose within a data set, and {path} is a single file. Drop them.")
    return reader(path, columns)


def _reader_for(name: str) -> _Reader | None:
    return _BINARY_READERS.get(Path(name).suffix) or _TEXT_READERS.get(Path(name.removesuffix(".gz")).suffix)
