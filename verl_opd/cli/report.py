"""`verl-opd report`: one HTML page about one or more runs."""

import argparse
import sys
from pathlib import Path

from verl_opd.errors import UserError, printable


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser("report", help="write report.html, with the curves and samples of one or more runs")
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="RUN_DIR",
        help="a run's trainer.default_local_dir; the report is written into the first",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # The other subcommands should not wait for the template engine to load.
    from verl_opd.report.diagnosis import diagnose
    from verl_opd.report.page import write_page
    from verl_opd.report.runs import load_runs

    try:
        runs = load_runs(arguments.folders)
        flags = diagnose(runs)
        path = write_page(runs, flags, arguments.folders[0])
    except UserError as error:  # it may quote a folder's name or its records
        raise UserError(printable(error)) from error
    # Standard output is the path alone, for `open $(verl-opd report RUN)`.
    for run, flag in flags:
        tries = (f"  Try {override}" for override in flag.overrides)
        print(printable(f"{flag.title} in {run.name}. {flag.detail}"), *tries, sep="\n", file=sys.stderr)
    print(printable(path))
