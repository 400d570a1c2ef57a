"""`verl-opd export`: a run's student as a model folder with a card."""

import argparse
from pathlib import Path

from verl_opd.errors import UserError, printable

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser(
        "export",
        help="write the best or the last checkpoint as a model folder with a card",
        description="Write a checkpoint's student as a folder that transformers and vLLM load, with a README.md card.",
    )
    parser.add_argument("run_folder", type=Path, metavar="RUN", help="a run's trainer.default_local_dir")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--step", type=int, metavar="N", help="default: the best by trainer.keep_best, or the last")
    parser.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=list(_DTYPES.values()),
        help="default: that of the checkpoint",
    )
    parser.add_argument("--base", metavar="MODEL", help="the model that the run started from, if it has moved")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # Importing verl takes seconds, which the other subcommands should not pay.
    from verl_opd.export.command import Request, export
    from verl_opd.export.overrides import Defaults
    from verl_opd.integration.launch.composing import compose
    from verl_opd.integration.launch.verls_defaults import verls_defaults

    folders = arguments.run_folder.expanduser(), arguments.folder.expanduser()
    try:
        lines = export(
            Request(*folders, arguments.step, arguments.dtype, arguments.base), Defaults(compose, verls_defaults)
        )
    except UserError as error:  # it may quote a folder's name or its records
        raise UserError(printable(error)) from error
    print("\n".join(map(printable, lines)))
