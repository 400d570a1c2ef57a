"""`verl-opd check`: the launch guards and the plan, without Ray, GPUs or model weights."""

import argparse


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser(
        "check",
        help="check a launch command and print its plan, without starting it",
        usage="%(prog)s OVERRIDE [OVERRIDE ...]",
        description="Check a launch and print its plan. The overrides and Hydra's flags are what you pass to main_ppo.",
    )
    parser.set_defaults(run=_run, takes_a_launch=True)


def _run(arguments: argparse.Namespace) -> None:
    # Importing verl takes seconds, which the other subcommands should not pay.
    from verl_opd.integration.launch.start import check

    print(check(arguments.overrides))
