"""Holds converted rows on disk until all are read.

Only then is it known how many there are, which the validation split needs, and the types of the other columns.
"""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from verl_opd.data.records import MAX_RECORD_SIZE, RESPONSE_COLUMN, STOPPED_COLUMN, TOOLS_COLUMN, too_large_error
from verl_opd.errors import UserError

_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
_MESSAGE = pa.struct(
    {
        "role": pa.string(),
        "content": pa.string(),
        "reasoning_content": pa.string(),
        "tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION})),
        "tool_call_id": pa.string(),
        "name": pa.string(),
        "loss": pa.bool_(),
    }
)
_PLAIN_FIELDS = frozenset({"role", "content"})
# A file has each of these only if some row has a value for it.
_OPTIONAL_COLUMNS = {RESPONSE_COLUMN: pa.list_(_MESSAGE), STOPPED_COLUMN: pa.bool_(), TOOLS_COLUMN: pa.string()}
VERL_SCHEMA = pa.schema(
    {
        "prompt": pa.list_(_MESSAGE),
        "data_source": pa.string(),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct({"index": pa.int64()}),
    }
)
_BATCH_ROWS = 8192
_BATCH_CHARACTERS = 8_000_000


class Spool:
    def __init__(self, file: IO[bytes], keep: Sequence[str]) -> None:
        self._optional = {name: kind for name, kind in _OPTIONAL_COLUMNS.items() if name not in keep}
        self._unused = set(self._optional)
        self._schema = self._known_schema = pa.schema([*VERL_SCHEMA, *pa.schema(self._optional)])
        # Of messages, those that some row has.
        self._fields = {name: set(_PLAIN_FIELDS) for name in ("prompt", RESPONSE_COLUMN) if name not in keep}
        self._most_turns = 0  # of a response
        self._file = file
        self._keep = [name for name in keep if name not in VERL_SCHEMA.names]
        self._batches = 0
        self._rows: list[dict[str, Any]] = []
        self._size = 0
        self._last = ""

    def add(self, row: dict[str, Any], where: str) -> None:
        self._unused -= {name for name in self._unused if row[name] is not None}
        if RESPONSE_COLUMN in self._fields:
            self._most_turns = max(self._most_turns, len(row[RESPONSE_COLUMN] or []))
        size = 0
        for name, fields in self._fields.items():
            if messages := row[name]:
                fields.update(*messages)
                size = max(size, sum(map(_message_size, messages)))
        size += len(row["reward_model"]["ground_truth"] or "") + sum(_size(row[name]) for name in self._keep)
        if TOOLS_COLUMN in self._optional:
            size += len(row[TOOLS_COLUMN] or "")
        if size > MAX_RECORD_SIZE:
            raise too_large_error(where)
        self._rows.append(row)
        self._size += size
        self._last = where
        if len(self._rows) >= _BATCH_ROWS or self._size >= _BATCH_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if not self._rows:
            return
        table = pa.Table.from_pylist(self._rows, self._known_schema)
        for name in self._keep:
            try:
                table = table.append_column(name, pa.array([row[name] for row in self._rows]))
                self._schema = pa.unify_schemas([self._schema, table.schema], promote_options="permissive")
            except (pa.ArrowException, OverflowError) as error:
                raise UserError(
                    f"--keep {name}: the values up to {self._last} do not share one type ({error}). "
                    "Give them one, for example by writing them all as text."
                ) from error
        # A stream for each batch, since its types may differ from the next one's.
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table)
        self._batches += 1
        self._rows, self._size = [], 0

    @property
    def schema(self) -> pa.Schema:
        return self._finished(self._schema.empty_table()).schema

    def tables(self) -> Iterator[pa.Table]:
        """Every flushed row, in order and in the types that fit all of them."""
        self._file.seek(0)
        for _ in range(self._batches):
            yield self._finished(pa.ipc.open_stream(self._file).read_all().cast(self._schema))

    def _finished(self, table: pa.Table) -> pa.Table:
        """Without what no row has. Responses are messages only if some row has more than one text."""
        table = table.drop_columns(list(self._unused))
        for name, fields in self._fields.items():
            if name in self._unused:
                continue
            if name == RESPONSE_COLUMN and self._most_turns == 1 and fields == _PLAIN_FIELDS:
                column = pc.struct_field(pc.list_element(table[name], 0), "content")
            else:
                column = table[name].cast(pa.list_(pa.struct([field for field in _MESSAGE if field.name in fields])))
            table = table.set_column(table.schema.get_field_index(name), name, column)
        return table


def _message_size(message: dict[str, Any]) -> int:
    return len(message["content"]) + len(message.get("reasoning_content", "")) + _size(message.get("tool_calls", ""))


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 1
