"""Holds converted rows on disk until all are read.

Only then is it known how many there are, which the validation split needs, and the types of the other columns.
"""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from verl_opd.data.records import MAX_RECORD_SIZE, RESPONSE_COLUMN, too_large_error
from verl_opd.errors import UserError

VERL_SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
        "data_source": pa.string(),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct({"index": pa.int64()}),
    }
)
_BATCH_ROWS = 8192
_BATCH_CHARACTERS = 8_000_000


class Spool:
    def __init__(self, file: IO[bytes], keep: Sequence[str]) -> None:
        self._takes_responses = RESPONSE_COLUMN not in keep
        response = [pa.field(RESPONSE_COLUMN, VERL_SCHEMA.field("prompt").type)] * self._takes_responses
        self._schema = self._known_schema = pa.schema([*VERL_SCHEMA, *response])
        self._most_turns = 0  # of a response
        self._file = file
        self._keep = [name for name in keep if name not in VERL_SCHEMA.names]
        self._batches = 0
        self._rows: list[dict[str, Any]] = []
        self._size = 0
        self._last = ""

    def add(self, row: dict[str, Any], where: str) -> None:
        response = (row[RESPONSE_COLUMN] if self._takes_responses else None) or []
        self._most_turns = max(self._most_turns, len(response))
        size = max(sum(len(message["content"]) for message in messages) for messages in (row["prompt"], response))
        size += len(row["reward_model"]["ground_truth"] or "") + sum(_size(row[name]) for name in self._keep)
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
        """Responses are messages only if some row has several, and no column if no row has any."""
        if not self._takes_responses or self._most_turns > 1:
            return table
        if not self._most_turns:
            return table.drop_columns(RESPONSE_COLUMN)
        texts = pc.struct_field(pc.list_element(table[RESPONSE_COLUMN], 0), "content")
        return table.set_column(len(VERL_SCHEMA), RESPONSE_COLUMN, texts)


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, list | dict):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 1
