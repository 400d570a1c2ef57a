"""`verl-opd prepare`: a data set or a file of prompts in, verl's Parquet out."""

import argparse
import math
import signal
import sys
from pathlib import Path

from verl_opd.data.records import MAX_RECORD_SIZE, PROMPT_COLUMNS, Columns
from verl_opd.data.templates import TEMPLATES
from verl_opd.errors import UserError, printable


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser(
        "prepare",
        help="turn a data set or a file of prompts into verl's format",
        description="Turn a data set or a file of prompts into the Parquet that verl trains on.",
        epilog=f"Column names match in any letter case. A record may hold up to {MAX_RECORD_SIZE:,} characters.",
    )
    parser.add_argument(
        "input",
        metavar="INPUT",
        help="a Hugging Face data set (OWNER/NAME or a folder), or a .parquet, .arrow, .json, .jsonl, .csv, .tsv or "
        ".txt file (one prompt a line)",
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT.parquet", help="the file to write")
    parser.add_argument(
        "--prompt",
        metavar="COLUMN",
        help=f"the column of prompts (default: one of {', '.join(PROMPT_COLUMNS)}; else conversations or instruction)",
    )
    parser.add_argument(
        "--answer",
        metavar="COLUMN",
        help="the column of final answers, for a reward (default: answer, ground_truth or verl's reward_model)",
    )
    parser.add_argument(
        "--response",
        metavar="COLUMN",
        help="the column of whole answers to train on (default: response, Alpaca's output, or the replies)",
    )
    parser.add_argument(
        "--reasoning",
        metavar="COLUMN",
        help="the column of each answer's thought (default: reasoning_content)",
    )
    parser.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="carry this column through; may be repeated"
    )
    parser.add_argument("--template", choices=list(TEMPLATES), help="wrap each question in a recipe's prompt")
    parser.add_argument(
        "--data-source",
        metavar="NAME",
        help="the name that verl reports and routes these rows by (default: default); --keep data_source takes it from "
        "each row instead",
    )
    parser.add_argument(
        "--val-size",
        type=_rows_or_share,
        default=0,
        metavar="N",
        help="hold out N random prompts, or a share such as 0.05, in OUTPUT.val.parquet, each with all its copies",
    )
    parser.add_argument(
        "--skip-bad", action="store_true", help="skip and count the rows whose conversation cannot be read"
    )
    parser.add_argument("--split", metavar="NAME", help="a data set's split (default: train, or its only one)")
    parser.add_argument("--subset", metavar="NAME", help="a data set's configuration, where it has several")
    parser.set_defaults(run=_run)


def _rows_or_share(text: str) -> float:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not (0 <= size < 1 or (size >= 1 and text.isdecimal())):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of prompts, like 500, nor a share, like 0.05")
    return size


def _run(arguments: argparse.Namespace) -> None:
    # The other subcommands should not wait for pyarrow to load.
    from verl_opd.data.convert import prepare

    # A scheduler's SIGTERM should clear the unfinished files away, as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        summary = prepare(
            arguments.input,
            arguments.output.expanduser(),
            Columns(arguments.prompt, arguments.answer, tuple(arguments.keep), arguments.response, arguments.reasoning),
            split=arguments.split,
            subset=arguments.subset,
            template=arguments.template,
            data_source=arguments.data_source,
            val_size=arguments.val_size,
            skip_bad=arguments.skip_bad,
        )
    except UserError as error:  # it may quote the input
        raise UserError(printable(error)) from error
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    for note in summary.notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
    for path, rows in summary.rows.items():
        print(f"Wrote {rows:,} row(s) to {printable(path)}")
    if summary.responses:
        total = sum(summary.rows.values())
        print(f"{summary.responses:,} of {total:,} have a response, which distillation.off_policy.share trains on.")
    if summary.answers:
        print(f"{summary.answers:,} of {sum(summary.rows.values()):,} have an answer.")
    else:
        print("None has an answer. Distillation needs none; for a reward, name their column with --answer.")
