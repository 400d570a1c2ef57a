"""Reads Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from verl_opd.data.records import Columns, Record
from verl_opd.errors import UserError

BATCH_ROWS = 256


def read_parquet(path: Path, columns: Columns) -> Iterator[Record]:
    try:
        # By default pyarrow fetches whole row groups, and one may be the whole file.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            names = columns.table_layout(file.schema_arrow.names, str(path)).names()
            batches = file.iter_batches(BATCH_ROWS, columns=names, use_threads=False)
            yield from read_batches(batches, columns, str(path))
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
        layout = columns.table_layout(batch.schema.names, source)
        wanted = batch.select(layout.names())
        for start in range(0, len(wanted), BATCH_ROWS):
            for row in wanted.slice(start, BATCH_ROWS).to_pylist():
                number += 1
                yield layout.record(f"{source}, row {number}", row)


def _unreadable_error(path: Path, kind: str, error: Exception) -> UserError:
    return UserError(
        f"Cannot read {path} as {kind}: {str(error).rstrip('.')}. "
        "Check that the file is whole (not a Git LFS pointer), and that its name matches its format."
    )
