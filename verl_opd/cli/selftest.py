"""`verl-opd selftest`: whether training is right on this cluster, with these settings."""

import argparse


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser(
        "selftest",
        help="train tiny models on your cluster, and compare with plain transformers",
        usage="%(prog)s [--keep] [OVERRIDE ...]",
        description="Train tiny made-up models through main_ppo, and check the results. The overrides are what you "
        "pass to main_ppo. Their engine, rollouts, parallel sizes and nodes are used, but not their models or data.",
    )
    parser.add_argument("--keep", action="store_true", help="keep the runs' folders and logs")
    parser.set_defaults(run=_run, takes_a_launch=True, has_a_default_launch=True)


def _run(arguments: argparse.Namespace) -> None:
    # Importing verl takes seconds, which the other subcommands should not pay.
    from verl_opd.integration.selftest.command import selftest

    selftest(arguments.overrides, arguments.keep)
