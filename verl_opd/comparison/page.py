"""One self-contained page: the table, and each metric against steps, sampled tokens and device hours."""

from collections.abc import Iterator
from statistics import fmean

from verl_opd.comparison import table
from verl_opd.comparison.cautions import cautions, verdicts
from verl_opd.comparison.costs import DEVICE_HOURS, SAMPLED_TOKENS, STEPS
from verl_opd.comparison.reading import DRAWN, is_validation_score
from verl_opd.comparison.results import Arm, Comparison
from verl_opd.report.charts import Chart, Line, Style, draw
from verl_opd.report.page import templates

_AXES = (STEPS, SAMPLED_TOKENS, DEVICE_HOURS)
_COLOURS = 8


def as_page(comparison: Comparison) -> str:
    styles = [Style(place, arm.name, dashed=place // _COLOURS % 2 == 1) for place, arm in enumerate(comparison.arms)]
    scores = sorted({metric for run in comparison.runs for metric in run.curves if is_validation_score(metric)})
    charts = {metric: list(_charts(comparison, styles, metric)) for metric in (comparison.metric, *scores, *DRAWN)}
    return (
        templates("verl_opd.comparison")
        .get_template("compare.html")
        .render(
            comparison=comparison,
            headings=table.HEADINGS,
            rows=[(style, table.cells(arm), arm.runs) for style, arm in zip(styles, comparison.arms, strict=True)],
            verdicts=list(verdicts(comparison)),
            cautions=list(cautions(comparison)),
            gaps=list(_gaps(comparison)),
            styles=styles,
            charts={metric: some for metric, some in charts.items() if some},
        )
    )


def _has_axis(arm: Arm, axis: str) -> bool:
    return all(axis in run.costs for run in arm.runs)


def _charts(comparison: Comparison, styles: list[Style], metric: str) -> Iterator[Chart]:
    for axis in _AXES:
        drawn = [(arm, style) for arm, style in zip(comparison.arms, styles, strict=True) if _has_axis(arm, axis)]
        if lines := [line for arm, style in drawn if (line := _line(arm, style, metric, axis)).points]:
            end = max(x for line in lines for x, _ in line.points)
            yield draw(lines, axis, end, has_whole_x=axis != DEVICE_HOURS)


def _line(arm: Arm, style: Style, metric: str, axis: str) -> Line:
    """The seeds' mean at each step, at the mean of what they had spent by then."""
    points, spans = [], []
    for step in arm.steps_with(metric):
        scores = arm.at(step, metric)
        points.append((fmean(run.costs[axis].get(step, 0) for run in arm.runs), sum(scores) / len(scores)))
        spans.append((min(scores), max(scores)))
    return Line(style, points, spans if len(arm.seeds) > 1 else ())


def _gaps(comparison: Comparison) -> Iterator[str]:
    for arm in comparison.arms:
        if missing := [axis for axis in _AXES if not _has_axis(arm, axis)]:
            yield f"{arm.label} has no record of its {' or '.join(missing)}."
        if any(run.settings.has_served_teacher for run in arm.runs):
            yield f"The device hours of {arm.label} leave out the server of a teacher with a URL."
