"""Parses the `verl-opd` command line and runs one subcommand."""

import argparse
import sys
from collections.abc import Sequence

from verl_opd.cli import check, compare, evaluate, export, generate, prepare, report, selftest
from verl_opd.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="verl-opd", description="Tools around a run. To train, use `python -m verl.trainer.main_ppo`."
    )
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in (selftest, prepare, generate, check, evaluate, report, compare, export):
        subcommand.add_parser(subcommands)
    # Hydra reads what is left, so that a launch's arguments mean what they mean to main_ppo.
    arguments, rest = parser.parse_known_args(argv)
    if not getattr(arguments, "takes_a_launch", False):
        parser.parse_args(argv)
    elif not (rest or getattr(arguments, "has_a_default_launch", False)):
        parser.error("the following arguments are required: OVERRIDE")
    arguments.overrides = rest
    try:
        if getattr(arguments, "takes_a_launch", False):
            _require_contract()
        arguments.run(arguments)
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _require_contract() -> None:
    """Before a subcommand imports what may be missing. This imports verl, which takes seconds."""
    from verl_opd.integration.contract import require_contract

    require_contract()
