"""`verl-opd generate`: the teachers' answers to the training prompts, for `distillation.off_policy`."""

import argparse
from pathlib import Path


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser(
        "generate",
        help="have the teacher answer the training prompts",
        usage="%(prog)s [--only-correct] [--only-stopped] OUTPUT.parquet OVERRIDE [OVERRIDE ...]",
        description="Have the teacher answer the prompts of data.train_files. The overrides are what you pass to "
        "main_ppo. After a kill, the same command goes on.",
    )
    parser.add_argument("--only-correct", action="store_true", help="write only the answers with a reward of 1 or more")
    parser.add_argument("--only-stopped", action="store_true", help="leave out the answers that hit the length limit")
    parser.add_argument("output", type=Path, metavar="OUTPUT.parquet", help="the file to write")
    parser.set_defaults(run=_run, takes_a_launch=True)


def _run(arguments: argparse.Namespace) -> None:
    # Importing verl takes seconds, which the other subcommands should not pay.
    from verl_opd.generation.output import Selection
    from verl_opd.generation.store import store_path
    from verl_opd.integration.generate.command import generate

    output = arguments.output.expanduser()
    counts = generate(output, arguments.overrides, Selection(arguments.only_correct, arguments.only_stopped))
    scored = (
        f"{counts['correct']:,} of {counts['scored']:,} scored 1 or more" if counts["scored"] else "none has a score"
    )
    print(f"Of {counts['all']:,} answer(s), {counts['stopped']:,} stopped, and {scored}.")
    print(f"Wrote {counts['kept']:,} row(s) to {output}")
    if counts["empty"] and counts["kept"] == counts["all"]:
        print(f"{counts['empty']:,} are empty, which training refuses. Add --only-stopped to leave those out too.")
    print(f"All answers stay in {store_path(output)}, so that another selection costs nothing. You may delete it.")
