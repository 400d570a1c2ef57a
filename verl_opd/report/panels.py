"""Chooses the charts of a report and fills them with the runs' metrics."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from verl_opd.objectives.horizons import HORIZON, REPEATED, TRUNCATED
from verl_opd.report.charts import Chart, Line, Style, draw
from verl_opd.report.formatting import short_number
from verl_opd.report.runs import (
    CUSTOM_FUNCTIONS,
    DRIFT,
    ENTROPY,
    GIVEN_LOSS,
    GIVEN_NLL,
    LENGTH,
    LOGGED,
    LOSS,
    ON_POLICY_LOSS,
    REWARD,
    TEACHER_KL,
    TEACHERS_KL,
    VALIDATION_SCORE,
    Run,
)

# For each run, in order: the x of each of its steps.
XAxis = Sequence[Mapping[int, float]]
_PASS_AT_K = re.compile(r"val-aux/(?P<source>.+)/(?:acc|reward)/pass@(?P<k>\d+)")


class LegendEntry(NamedTuple):
    style: Style
    text: str


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    charts: list[Chart]  # one for each x-axis
    legend: list[LegendEntry]


def x_axes(runs: Sequence[Run]) -> dict[str, XAxis]:
    axes: dict[str, XAxis] = {"policy iteration": [{n: n for n in run.outline.step_numbers()} for run in runs]}
    gradient_steps = [by_step for run in runs if (by_step := run.gradient_steps()) is not None]
    if len(gradient_steps) == len(runs):
        axes["gradient step"] = gradient_steps
    return axes


def curve_panels(runs: Sequence[Run], axes: Mapping[str, XAxis]) -> list[Panel]:
    """A panel for each metric that some run has a finite value of."""
    titles = {
        LOSS: "Distillation loss",
        ON_POLICY_LOSS: "Loss on its own answers",
        GIVEN_LOSS: "Loss on given answers",
        GIVEN_NLL: "NLL of given answers",
        **{metric: f"Mean token {slot}" for metric, slot in CUSTOM_FUNCTIONS.items()},
        **{match[0]: f"Your objective: {match['name']}" for match in _matching(LOGGED, runs)},
        **{match[0]: f"KL to the teacher {match['name']}" for match in _matching(TEACHERS_KL, runs)},
        REWARD: "Training reward",
        **_validation_titles(runs),
        **_pass_titles(runs),
        TEACHER_KL: "Validation KL to the teacher",
        LENGTH: "Answer length, in tokens",
        TRUNCATED: "Share cut off at the length limit",
        HORIZON: "Horizon, in tokens",
        REPEATED: "Share that ends in a loop",
        DRIFT: "Drift within a batch, in nats",
        ENTROPY: "Entropy, in nats",
    }
    return [
        _curve_panel(title, metric, runs, axes)
        for metric, title in titles.items()
        if any(run.finite_values(metric) for run in runs)
    ]


def position_panel(runs: Sequence[Run]) -> Panel | None:
    """Each run's first and last KL along the answer."""
    lines, legend = [], []
    for run in runs:
        measured = [(step.step, step.position_kl) for step in run.with_position_kl if step.position_kl]
        for step, bins in measured:
            style = Style(run.index, f"{run.name}, step {step:,}", dashed=step != measured[-1][0])
            lines.append(Line(style, list(zip(bins.starts, bins.kl, strict=False))))
            legend.append(LegendEntry(style, f"step {step:,}"))
    if not lines:
        return None
    chart = draw(lines, "token position", max((x for line in lines for x, _ in line.points), default=0))
    return Panel("KL by position in the answer", "sampled reverse KL, first and last step", [chart], legend)


def _matching(pattern: re.Pattern[str], runs: Sequence[Run]) -> list[re.Match[str]]:
    metrics = sorted({metric for run in runs for metric in run.outline.metric_names()})
    return list(filter(None, map(pattern.fullmatch, metrics)))


def _validation_titles(runs: Sequence[Run]) -> dict[str, str]:
    titles = {}
    for match in _matching(VALIDATION_SCORE, runs):
        source = "" if match["source"] == "default" else f": {match['source']}"
        titles[match[0]] = f"Validation {'accuracy' if match['kind'] == 'acc' else 'reward'}{source}"
    return titles


def _pass_titles(runs: Sequence[Run]) -> dict[str, str]:
    """For each data source, the largest k that each run has."""
    shown = {}
    for run in runs:
        by_k = sorted(_matching(_PASS_AT_K, [run]), key=lambda match: int(match["k"]))
        for source, match in {match["source"]: match for match in by_k}.items():
            shown[match[0]] = f"Validation pass@{match['k']}{'' if source == 'default' else f': {source}'}"
    return shown


def _curve_panel(title: str, metric: str, runs: Sequence[Run], axes: Mapping[str, XAxis]) -> Panel:
    series, last_given_steps = [run.series(metric) for run in runs], [run.switch() for run in runs]
    validated = VALIDATION_SCORE.fullmatch(metric)
    levels = [
        (Style(run.index, f"{run.name}: the teacher", dashed=True), score)
        for run in runs
        if validated and (score := run.teachers_score(validated["source"])) is not None
    ]
    charts = []
    for label, axis in axes.items():
        lines = [
            Line(Style(run.index, run.name), [(x_of[step], value) for step, value in values])
            for run, values, x_of in zip(runs, series, axis, strict=True)
            if values
        ]
        switches = [
            (Style(run.index, f"{run.name}: the given answers end with step {step:,}"), x_of[step])
            for run, step, x_of in zip(runs, last_given_steps, axis, strict=True)
            if step is not None
        ]
        # Every panel spans the same steps, so that they can be read against each other.
        charts.append(draw(lines, label, max(max(x_of.values(), default=0) for x_of in axis), switches, levels))
    legend = [LegendEntry(line.style, _first_to_last(line)) for line in lines]
    legend += [LegendEntry(style, f"the teacher: {short_number(score)}") for style, score in levels]
    return Panel(title, metric, charts, legend)


def _first_to_last(line: Line) -> str:
    ends = [line.points[0], line.points[-1]] if len(line.points) > 1 else line.points
    return " → ".join(short_number(value) for _, value in ends)
