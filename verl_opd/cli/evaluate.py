"""`verl-opd eval`: the scores of the untrained student, the teachers and the checkpoints, and each teacher's fit."""

import argparse
import json
import os
from pathlib import Path

from verl_opd.errors import UserError, printable


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser(
        "eval",
        help="score the untrained student, each teacher and the run's checkpoints",
        usage="%(prog)s [--json FILE] [--fit-answers N] OVERRIDE [OVERRIDE ...]",
        description="Validate the untrained student, each teacher and the run's checkpoints on data.val_files, and "
        "measure how well each teacher fits the untrained student. The overrides are what you pass to main_ppo.",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each model's validation metrics here")
    parser.add_argument(
        "--fit-answers",
        type=int,
        default=1024,
        metavar="N",
        help="the most answers that each teacher reads for its fit; 0 skips the fit (default: %(default)s)",
    )
    parser.set_defaults(run=_run, takes_a_launch=True)


def _run(arguments: argparse.Namespace) -> None:
    # Importing verl takes seconds, which the other subcommands should not pay.
    from verl_opd.integration.evaluate.command import evaluate
    from verl_opd.runs.score_table import as_text, metrics_by_model
    from verl_opd.runs.versioned import write_whole

    if arguments.fit_answers < 0:
        raise UserError(f"--fit-answers {arguments.fit_answers} is no count. Give 1 or more, or 0 to skip the fit.")
    output = arguments.json and arguments.json.expanduser().absolute()
    if output:
        existing = next(folder for folder in output.parents if folder.exists())
        if output.is_dir() or not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise UserError(f"--json {printable(output)} cannot be written. Name a file in a writable folder.")
    so_far = None
    try:
        for so_far in evaluate(arguments.overrides, arguments.fit_answers):
            if output:
                write_whole(output, json.dumps(metrics_by_model(so_far), indent=1))
    finally:
        if so_far:  # also when a later model fails
            print(f"\n{as_text(so_far)}")
