"""Reads Parquet and Arrow files, a batch at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from verl_opd.data.records import Columns, Record
from verl_opd.errors import UserError

BATCH_ROWS = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    try:
        # By default pyarrow fetches whole row groups, and one may be the whole file.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            column_map = columns.table_column_map(file.schema_arrow.names, str(path))
            batches = file.iter_batches(BATCH_ROWS, columns=column_map.names(), use_threads=False)
            for record in read_batches(batches, columns, str(path)):
                yield record._replace(left_out=column_map.left_out) if column_map.left_out else record
    except (pa.ArrowException, OSError) as error:
        raise _unreadable_error(path, "Parquet", error) from error


def read_arrow(path: Path, columns: Columns) -> Iterator[Record]:
    try:
        with open(path, "rb") as file:
            if file.peek(6).startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
            else:  # the streaming layout, which `datasets` writes
                batches = pa.ipc.open_stream(file)
            yield from read_batches(batches, columns, str(path))
    except (pa.ArrowException, OSError) as error:
        raise _unreadable_error(path, "Arrow", error) from error


def read_batches(batches: Iterable[pa.RecordBatch | pa.Table], columns: Columns, source: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        column_map = columns.table_column_map(batch.schema.names, source)
        wanted = batch.select(column_map.names())
        encoded = [field for field in wanted.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(wanted), BATCH_ROWS):
            for row in wanted.slice(start, BATCH_ROWS).to_pylist():
                number += 1
                row.update((field.name, _decoded(row[field.name], field.type)) for field in encoded)
                yield column_map.record(f"{source}, row {number}", row)


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores values of mixed types as JSON text; left so, the answer x+1 would keep its quotes."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        # Numbers stay as written, and so does text that `datasets` mistook for JSON.
        with suppress(ValueError):
            decoded = json.loads(value)
            return value if isinstance(decoded, int | float) else decoded
        return value
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _unreadable_error(path: Path, kind: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot read {path} as {kind}: {str(error).rstrip('.')}. "
        "Check that the file is whole (not a Git LFS pointer), and that its name matches its format."
    )
