"""`verl-opd report`: one HTML page about one or more runs."""

import argparse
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
    from verl_opd.report import write_report

    try:
        print(printable(write_report(arguments.folders)))
    except UserError as error:  # it may quote a folder's name or its records
        raise UserError(printable(error)) from error
