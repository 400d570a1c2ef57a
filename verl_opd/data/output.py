"""Writes the Parquet files, whole or not at all."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from verl_opd.data.spool import Spool
from verl_opd.errors import UserError
from verl_opd.whole_file import replace_when_whole

FORMAT_VERSION = 1
FORMAT_VERSION_KEY = b"verl_opd.format_version"


def validation_path(output: Path) -> Path:
    return output.with_name(f"{output.stem}.val.parquet")


def require_parquet_name(output: Path) -> None:
    if output.suffix != ".parquet":
        raise UserError(f"verl knows Parquet by its name, so the output must end in .parquet, and {output} does not.")


def check_replaceable(output: Path, source: Path) -> None:
    """Only an earlier output may be replaced: swapped arguments must not cost anyone their data."""
    if not output.exists():
        return
    if source.exists() and output.samefile(source):
        raise UserError(f"{output} is both the input and an output. Choose another name for the output.")
    try:
        version = (pq.read_schema(output).metadata or {}).get(FORMAT_VERSION_KEY)
    except (pa.ArrowException, OSError):
        version = None
    if version is None:
        raise UserError(f"{output} exists and was not written by `verl-opd prepare`. Remove it or choose another name.")


def write_parquet(spool: Spool, output: Path, is_held_out: Iterator[bool] | None) -> None:
    schema = spool.schema.with_metadata({FORMAT_VERSION_KEY: str(FORMAT_VERSION)})
    paths = [output, validation_path(output)] if is_held_out else [output]
    # The writers close before either file is renamed, so a full disk cannot leave a new file beside an old one.
    with ExitStack() as renames, ExitStack() as closes:
        drafts = [renames.enter_context(replace_when_whole(path)) for path in paths]
        writers = [closes.enter_context(pq.ParquetWriter(draft, schema, compression="zstd")) for draft in drafts]
        choices = is_held_out or itertools.repeat(False)
        for table in spool.tables():
            for_validation = [next(choices) for _ in range(len(table))]
            for writer, wanted in zip(writers, (False, True), strict=False):
                part = table.filter(pa.array([choice == wanted for choice in for_validation]))
                if len(part):
                    writer.write_table(part)
