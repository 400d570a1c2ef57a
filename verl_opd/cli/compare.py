"""`verl-opd compare`: a table and a page about the arms of an experiment."""

import argparse
from pathlib import Path

from verl_opd.errors import UserError, printable
from verl_opd.whole_file import replace_when_whole


def add_parser(subcommands: argparse._SubParsersAction) -> None:
    parser = subcommands.add_parser("compare", help="group runs into arms, and give each its mean over seeds")
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN", help="a run's folder, or that of a sweep")
    parser.add_argument("--metric", metavar="NAME", help="by default the validation score, or else the teacher's KL")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the table here")
    parser.add_argument("--html", type=Path, metavar="FILE", help="the page; by default compare.html in the first RUN")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    # The other subcommands should not wait for these to load.
    from verl_opd.comparison import cautions, page, results, table

    comparison = results.compare(arguments.folders, arguments.metric)
    print(printable(f"The last value of {comparison.metric}"), table.as_text(comparison), "", sep="\n")
    passed_over = [f"Passed over: {text}" for text in comparison.passed_over]
    for text in (*cautions.verdicts(comparison), *cautions.cautions(comparison), *passed_over):
        print(printable(text))
    if arguments.csv:
        _write(arguments.csv, table.as_csv(comparison), "--csv")
    path = arguments.html or comparison.folder / "compare.html"
    _write(path, page.as_page(comparison), "--html")
    print(printable(f"The page is {path}"))


def _write(path: Path, text: str, option: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_when_whole(path.absolute()) as draft:
            draft.write_bytes(text.encode(errors="replace"))  # a folder's name may not be valid Unicode
    except OSError as error:
        raise UserError(
            printable(f"Cannot write {path}: {error.strerror}. Name another file with {option}.")
        ) from error
