"""The training files, a batch at a time. verl's own data set holds them whole."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from verl_opd.errors import UserError, first_line

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Row:
    number: int  # over all files, from 1
    values: dict[str, Any]


class PromptFiles:
    def __init__(self, names: Sequence[str], max_samples: int, shuffle: bool, seed: int | None) -> None:
        patterns = map(os.path.expanduser, names)
        self.paths = [Path(file) for name in patterns for file in sorted(glob.glob(name)) or [name]]
        try:
            schemas, counts = zip(*map(_schema_and_count, self.paths), strict=True)
            self.schema = pa.unify_schemas(schemas, promote_options="permissive").remove_metadata()
        except Exception as error:  # `datasets` passes on the errors of every format under it
            raise UserError(
                f"data.train_files={', '.join(names)} cannot be read ({first_line(error)}). "
                "Set it to a file of prompts that `verl-opd prepare` has written."
            ) from error
        self.count, self._chosen = sum(counts), None
        if 0 < max_samples < self.count:  # the same rows that verl draws
            drawn = np.random.default_rng(seed).choice(self.count, max_samples, replace=False)
            self.count, self._chosen = max_samples, drawn + 1 if shuffle else np.arange(max_samples) + 1

    def batches(self) -> Iterator[tuple[pa.Table, list[Row]]]:
        start = 1
        for batch in (batch for path in self.paths for batch in _batches(path)):
            table = pa.concat_tables([self.schema.empty_table(), pa.table(batch)], promote_options="permissive")
            numbers = np.arange(start, start + len(table))
            start += len(table)
            if self._chosen is not None:
                is_chosen = np.isin(numbers, self._chosen)
                table, numbers = table.filter(is_chosen), numbers[is_chosen]
            yield table, list(map(Row, numbers.tolist(), table.to_pylist()))

    def rows(self) -> Iterator[Row]:
        return (row for _, rows in self.batches() for row in rows)


def _schema_and_count(path: Path) -> tuple[pa.Schema, int]:
    if path.suffix == ".parquet":
        return pq.read_schema(path), pq.read_metadata(path).num_rows
    table = _mapped_json(path)
    return table.schema, len(table)


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.suffix != ".parquet":
        yield from _mapped_json(path).to_batches(_BATCH_ROWS)
        return
    # By default pyarrow fetches whole row groups, and one may be the whole file.
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _mapped_json(path: Path) -> pa.Table:
    """As verl reads it: converted once, into a cache on the disk."""
    import datasets

    if path.suffix not in (".json", ".jsonl"):
        raise ValueError(f"verl reads .parquet, .json and .jsonl, and not {path.name}")
    return datasets.load_dataset("json", data_files=str(path))["train"].data.table
