"""`verl-opd check`: the launch guards and the plan, without Ray, GPUs or model weights."""

import argparse


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser("check", help="check a launch command and print its plan, without starting it")
    parser.add_argument("overrides", nargs="+", metavar="OVERRIDE", help="what you would pass to main_ppo")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # Importing verl takes seconds, which the other subcommands should not pay.
    from verl_opd.integration.launch.start import check

    print(check(arguments.overrides))
