"""Parses the `verl-opd` command line and runs one subcommand."""

import argparse
import sys
from collections.abc import Sequence

from verl_opd.cli import check, generate, prepare, report
from verl_opd.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="verl-opd", description="Tools around a run. To train, use `python -m verl.trainer.main_ppo`."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in (prepare, generate, check, report):
        subcommand.add_parser(subcommands)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
