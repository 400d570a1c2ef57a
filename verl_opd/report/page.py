"""Fills the page's template and writes `report.html`."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from verl_opd.errors import UserError
from verl_opd.report import charts, samples
from verl_opd.report.diagnosis import diagnose
from verl_opd.report.flags import Flag
from verl_opd.report.formatting import short_number
from verl_opd.report.overview import overview
from verl_opd.report.panels import curve_panels, position_panel, x_axes
from verl_opd.report.runs import Run, load_runs
from verl_opd.report.timing import time_by_part
from verl_opd.runs import score_table
from verl_opd.whole_file import replace_when_whole


def write_report(folders: Sequence[Path]) -> Path:
    """Write `report.html` about all the runs into the first one's folder, and return its path."""
    runs = load_runs(folders)
    return write_page(runs, diagnose(runs), Path(folders[0]))


def write_page(runs: Sequence[Run], flags: Sequence[tuple[Run, Flag]], folder: Path) -> Path:
    page, path = _render(runs, flags), folder / "report.html"
    try:
        with replace_when_whole(path) as draft:
            # A folder's name, or a token that is half a character, may not be valid Unicode.
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Put a writable run folder first.") from error
    return path


def templates(*packages: str) -> jinja2.Environment:
    """The report's own, and those of `packages`. Whatever fills them is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(each) for each in ("verl_opd.report", *packages)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["short"] = short_number
    environment.globals |= {"frame": charts, "shade_thresholds": samples.SHADE_THRESHOLDS}
    return environment


def _render(runs: Sequence[Run], flags: Sequence[tuple[Run, Flag]]) -> str:
    axes = x_axes(runs)
    examples = [(run, _examples_by_heading(run)) for run in runs]
    template = templates().get_template("report.html")
    return template.render(
        runs=runs,
        overview=overview(runs),
        flags=flags,
        score_headings=score_table.HEADINGS,
        evaluations=[
            (run, latest, score_table.rows_of(latest), score_table.verdicts(latest))
            for run in runs
            for latest in run.evaluations[-1:]
        ],
        times=[(run, parts) for run in runs if (parts := time_by_part(run))],
        axes=list(axes),
        panels=[panel for panel in (*curve_panels(runs, axes), position_panel(runs)) if panel],
        examples=[(run, by_heading) for run, by_heading in examples if by_heading],
    )


def _examples_by_heading(run: Run) -> dict[str, list[samples.Example]]:
    examples = {
        "Validation prompts": samples.validation_examples(run),
        "Latest training rollouts": samples.latest_examples(run.with_training_samples, "train"),
        "Latest given answers": samples.latest_examples(run.with_given_samples, "given"),
    }
    return {heading: some for heading, some in examples.items() if some}
