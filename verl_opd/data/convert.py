"""The whole of `verl-opd prepare`: read, convert, split, write."""

import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from verl_opd.data.output import check_replaceable, require_parquet_name, validation_path, write_parquet
from verl_opd.data.records import RESPONSE_COLUMN, STOPPED_COLUMN, Columns
from verl_opd.data.rows import RowBuilder
from verl_opd.data.sources import read_records
from verl_opd.data.split import Split, task_of, tasks_in
from verl_opd.data.spool import VERL_SCHEMA, Spool
from verl_opd.errors import UserError

DEFAULT_DATA_SOURCE = "default"


@dataclass(frozen=True)
class Summary:
    rows: dict[Path, int]  # of each file written
    answers: int  # rows that have one
    responses: int
    notes: list[str]


def prepare(
    source: str,
    output: Path,
    columns: Columns,
    *,
    split: str | None = None,
    subset: str | None = None,
    template: str | None = None,
    data_source: str | None = None,
    val_size: float = 0,
    skip_bad: bool = False,
) -> Summary:
    """Write `source` to `output` in verl's format. A `val_size` below 1 is a share of the distinct prompts."""
    _check_request(output, columns, data_source)
    records = read_records(source, columns, split, subset)
    builder = RowBuilder(template, data_source or DEFAULT_DATA_SOURCE, columns, skip_bad)
    try:
        for path in [output, validation_path(output)] if val_size else [output]:
            check_replaceable(path, Path(source).expanduser())
        output.parent.mkdir(parents=True, exist_ok=True)
        # Beside the output, because /tmp is often small or in memory.
        with tempfile.TemporaryFile(dir=output.parent) as scratch, closing(Split(val_size)) as holdout:
            earlier = set() if val_size else tasks_in(validation_path(output))
            spool = Spool(scratch, list(dict.fromkeys(columns.keep)))
            with tqdm(records, desc="Reading", unit=" rows", delay=1, leave=False, disable=None) as progress:
                for record in progress:
                    if (row := builder.build(record)) is not None:
                        spool.add(row, record.where)
                        if val_size:
                            holdout.add(row)
                        elif earlier and task_of(row) in earlier:
                            raise UserError(
                                f"{record.where} is also in {validation_path(output)}, so the run would train on what "
                                "it validates. Give --val-size again, or delete that file."
                            )
            spool.flush()
            if not builder.rows:
                wanted = "prompts with a response" if columns.response else "prompts"
                flags = "--prompt and --response columns" if columns.response else "--prompt column"
                causes = "".join(f" {note}." for note in builder.notes.lines())
                raise UserError(f"{source} holds no {wanted}.{causes} Check that it is not empty, and the {flags}.")
            if val_size:
                holdout.choose()
            write_parquet(spool, output, holdout.is_held_out() if val_size else None)
    except sqlite3.Error as error:
        raise UserError(
            f"--val-size cannot list the prompts in a temporary file: {error}. Set TMPDIR to a folder with more room."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}. Choose a writable folder with enough room.") from error
    except pa.ArrowException as error:
        raise UserError(f"Parquet cannot hold a column of --keep: {error}. Write it as text, or drop it.") from error

    held_out = holdout.held_out_rows
    rows = {output: builder.rows - held_out} | ({validation_path(output): held_out} if held_out else {})
    notes = builder.notes.lines()
    if held_out and holdout.prompts < builder.rows:
        notes.append(
            f"the {builder.rows:,} rows hold {holdout.prompts:,} distinct prompts; {holdout.held_out_prompts:,} of "
            "those are held out, each with all its copies"
        )
    return Summary(rows, builder.answers, builder.responses, notes)


def _check_request(output: Path, columns: Columns, data_source: str | None) -> None:
    require_parquet_name(output)
    if "data_source" in columns.keep and data_source is not None:
        raise UserError("--keep data_source and --data-source both set the same column. Drop one of them.")
    if RESPONSE_COLUMN in columns.keep and columns.response is not None:
        raise UserError("--keep response and --response both set the same column. Drop one of them.")
    if STOPPED_COLUMN in columns.keep and (columns.response or RESPONSE_COLUMN).casefold() != RESPONSE_COLUMN:
        raise UserError(
            f"--keep {STOPPED_COLUMN} would tell training which answers of --response {columns.response} were cut. "
            f"Drop it; a column {columns.response}_stopped is carried without an option."
        )
    for name in columns.keep:
        if name in VERL_SCHEMA.names and name != "data_source":
            raise UserError(f"--keep {name} would replace the {name} column that verl reads. Rename it in the input.")
