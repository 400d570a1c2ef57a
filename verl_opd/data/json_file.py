"""Reads JSON and JSON Lines one record at a time. The content decides which it is, not the file's name."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from verl_opd.data.records import MAX_RECORD_SIZE, ColumnMap, Columns, Record, too_large_error
from verl_opd.data.text_file import check_decoded, open_text
from verl_opd.errors import UserError

_CHUNK_SIZE = 1 << 18
_MAX_REMEMBERED_KEYS = 1000
# What may lie between records: space, commas, byte-order marks, comment lines and a code fence.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|```).*)*")


class WrittenNumber(str):
    """A JSON number as it was written, so that the answer 0.50 does not become 0.5."""


_DECODER = json.JSONDecoder(parse_int=WrittenNumber, parse_float=WrittenNumber)


def read_json(path: Path, columns: Columns) -> Iterator[Record]:
    column_maps: dict[tuple[str, ...], ColumnMap] = {}
    keys_seen: dict[str, None] = {}
    for where, value in _records(path, columns):
        if value is None or value == {}:
            continue
        if type(value) is str:
            value = {columns.prompt or "prompt": value}
        elif isinstance(value, list) and value and _is_message(value[0], columns):
            value = {columns.prompt or "messages": value}
        if not isinstance(value, dict):
            raise UserError(
                f'{where}: expected a record such as {{"prompt": "..."}}, found {value!s:.60}. '
                "Write each row as an object."
            )
        keys = tuple(value)
        if keys not in column_maps:
            if len(column_maps) >= _MAX_REMEMBERED_KEYS:
                column_maps.clear()
            column_maps[keys] = columns.column_map(keys, where)
            keys_seen.update(
                dict.fromkeys(keys if len(keys_seen) < _MAX_REMEMBERED_KEYS else column_maps[keys].names())
            )
        yield column_maps[keys].record(where, value)
    if keys_seen:
        columns.require_named(list(keys_seen), str(path))


def _records(path: Path, columns: Columns) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        for index, (where, value) in enumerate(_Scanner(file, path).values(lambda item: _is_message(item, columns))):
            key = _wrapped_list(value, columns) if index == 0 else None
            if key is None:
                yield where, value
            else:
                for number, item in enumerate(value[key], start=1):
                    yield f"{path}, item {number} of {key!r}", item


def _is_message(value: Any, columns: Columns) -> bool:
    return isinstance(value, dict) and value.keys() >= {"role", "content"} and not columns.has_prompt(list(value))


def _wrapped_list(value: Any, columns: Columns) -> str | None:
    """The key under which a file like {"version": 1, "data": [...]} keeps its records."""
    if not isinstance(value, dict) or columns.has_prompt(list(value)):
        return None
    keys = [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict) and columns.has_prompt(list(items[0]))
    ]
    return keys[0] if len(keys) == 1 else None


class _Scanner:
    """Feeds the standard decoder a window of the file.

    Streaming parsers such as ijson know neither the line of a record nor how its numbers were written.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._window = ""
        self._position = 0
        self._line = 1  # of the position

    def values(self, is_message: Callable[[Any], bool] = lambda _: False) -> Iterator[tuple[str, Any]]:
        """The values at the top level, with the items of an array in place of the array, unless they are messages."""
        in_array = is_first = False
        while character := self._skip_gap():
            if character == ("]" if in_array else "["):
                in_array = is_first = not in_array
                self._position += 1
                continue
            where, value = self._where(), self._decode()
            yield where, self._rest_of_array(value, where) if is_first and is_message(value) else value
            is_first = False
        if in_array:
            raise UserError(f"{self._where()}: the file ends before its closing ]. It may be cut short; copy it again.")

    def _rest_of_array(self, first: Any, where: str) -> list[Any]:
        items, size = [first], 0
        while self._skip_gap() not in ("]", ""):
            items.append(self._decode())
            if (size := size + len(str(items[-1]))) > MAX_RECORD_SIZE:
                raise too_large_error(where)
        return items

    def _skip_gap(self) -> str:
        """Move to the next character that matters and return it, or nothing at the end of the file."""
        while True:
            end = gap.end() if (gap := _GAP.match(self._window, self._position)) else self._position
            self._move_to(max(self._position, self._window.rfind("\n", self._position, end)))
            if not self._reads_on_past(end):
                self._move_to(end)
                return self._window[end : end + 1]

    def _reads_on_past(self, end: int) -> bool:
        """A number, a comment or a fence may go on beyond the window."""
        return end > len(self._window) - 3 and end - self._position <= MAX_RECORD_SIZE and self._read_more()

    def _decode(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except RecursionError:
                raise UserError(f"{self._where()}: the record is nested too deeply. Flatten or remove it.") from None
            except json.JSONDecodeError as error:
                # The window may have ended inside a string, an escape or a word such as -Infinity.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                if cut_short and len(self._window) - self._position > MAX_RECORD_SIZE:
                    raise self._too_large_error() from error
                if not (cut_short and self._read_more()):
                    raise self._syntax_error(error) from error
            else:
                if end - self._position > MAX_RECORD_SIZE:
                    raise self._too_large_error()
                if not self._reads_on_past(end):
                    self._move_to(end)
                    return value

    def _read_more(self) -> bool:
        rest = self._window[self._position :]
        chunk = self._file.read(max(_CHUNK_SIZE, len(rest)))  # doubling keeps a long record linear in time
        if not chunk:
            return False
        self._window, self._position = rest + chunk, 0
        check_decoded(self._window, self._path, self._line)
        return True

    def _move_to(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _where(self) -> str:
        return f"{self._path}, line {self._line}"

    def _too_large_error(self) -> UserError:
        return UserError(f"{too_large_error(self._where())} If it holds all the rows, save those as JSON Lines.")

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._window.count("\n", self._position, error.pos)
        nearby = self._window[max(self._position, error.pos - 20) : error.pos + 20]
        start = "" if line == self._line else f" in the record that starts on line {self._line}"
        remedy = "Write each backslash twice." if "escape" in error.msg else "Correct or remove the record."
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return UserError(f"{self._path}, line {line}: not valid JSON{start} ({cause} near {nearby!r}). {remedy}")
