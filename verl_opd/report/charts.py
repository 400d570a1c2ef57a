"""Lays lines out as a chart: ticks and SVG paths. It knows nothing about runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from verl_opd.report.formatting import short_number, tick_label

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 346, 8, 154
_MAX_POINTS = 250
_MAX_DOTS = 30
# Beyond this, the arithmetic of an axis could overflow.
_LARGEST = 1e300

Point = tuple[float, float]


@dataclass(frozen=True)
class Style:
    colour: int
    label: str
    dashed: bool = False


@dataclass(frozen=True)
class Line:
    style: Style
    points: Sequence[Point]  # a value that is not finite leaves a gap
    spans: Sequence[tuple[float, float]] = ()  # if each point is a mean, the lowest and highest value behind it


@dataclass(frozen=True)
class Mark:
    """A tick or a dot, in the chart's coordinates."""

    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Trace:
    """A line as drawn. It does not keep the points, of which there is one for each step."""

    style: Style
    path: str
    band: str  # the lowest to the highest value, where values were averaged
    dots: list[Mark]


@dataclass(frozen=True)
class Chart:
    x_label: str
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    traces: list[Trace]
    switches: list[tuple[int, Mark]]  # upright lines, each with its colour
    levels: list[tuple[int, Mark]]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def draw(
    lines: Sequence[Line],
    x_label: str,
    x_end: float,
    switches: Sequence[tuple[Style, float]] = (),
    levels: Sequence[tuple[Style, float]] = (),
    has_whole_x: bool = True,
) -> Chart:
    """Lay the lines out over x from 0 to `x_end`. `switches` are upright lines at an x, and `levels` flat ones."""
    least = 1 if has_whole_x or not x_end else 0
    x_axis = _Axis(0, max(x_end, least), LEFT, RIGHT)
    x_step = max(least, _round_step(x_axis.high / 5))
    x_values = [index * x_step for index in range(int(x_axis.high / x_step) + 1)]
    heights = [y for line in lines for _, y in line.points] + [y for line in lines for span in line.spans for y in span]
    y_values = _y_ticks([*filter(_drawable, heights), *(y for _, y in levels)])
    y_axis = _Axis(y_values[0], y_values[-1], BOTTOM, TOP)
    return Chart(
        x_label,
        [Mark(x_axis.place(x), BOTTOM, tick_label(x)) for x in x_values],
        [Mark(LEFT, y_axis.place(y), tick_label(y)) for y in y_values],
        [_trace(line, x_label, x_axis, y_axis) for line in lines],
        [(style.colour, Mark(x_axis.place(x), TOP, style.label)) for style, x in switches],
        [(style.colour, Mark(LEFT, y_axis.place(y), style.label)) for style, y in levels],
    )


def _y_ticks(values: Sequence[float]) -> list[float]:
    low, high = min(values, default=0.0), max(values, default=0.0)
    if high - low <= max(0.01 * abs(high), 1e-12):  # flat: show it against 0, rather than magnify the noise
        low, high = (min(low, 0.0), max(high, 0.0)) if abs(high) > 1e-12 else (min(low, 0.0), 1.0)
    step = _round_step((high - low) / 5)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _drawable(value: float) -> bool:
    return abs(value) < _LARGEST  # False for NaN


def _x_text(x: float) -> str:
    return f"{x:,.0f}" if x >= 100 or x == int(x) else short_number(x)


def _trace(line: Line, x_label: str, x_axis: _Axis, y_axis: _Axis) -> Trace:
    def path(points: Sequence[Point]) -> str:
        return "M" + " ".join(f"{x_axis.place(x):g},{y_axis.place(y):g}" for x, y in points)

    size = max(1, math.ceil(len(line.points) / _MAX_POINTS))
    spans = line.spans or [(y, y) for _, y in line.points]
    buckets = [
        [
            (*point, *span)
            for point, span in zip(line.points[start : start + size], spans[start : start + size], strict=True)
            if _drawable(point[1]) and _drawable(span[0]) and _drawable(span[1])
        ]
        for start in range(0, len(line.points), size)
    ]
    label = line.style.label
    paths, bands, dots = [], [], []
    for stretch in (list(group) for filled, group in groupby(buckets, key=bool) if filled):
        means, lows, highs = [], [], []
        for xs, ys, lowest, highest in (zip(*bucket, strict=True) for bucket in stretch):
            x = fmean(xs)
            means.append((x, fmean(ys)))
            lows.append((x, min(lowest)))
            highs.append((x, max(highest)))
        paths.append(path(means))
        if size > 1 or line.spans:
            bands.append(path(lows + highs[::-1]) + "Z")
        if len(line.points) <= _MAX_DOTS or len(means) == 1:  # a path of one point draws nothing
            dots += [
                Mark(x_axis.place(x), y_axis.place(y), f"{label}: {short_number(y, 4)} at {x_label} {_x_text(x)}")
                for x, y in means
            ]
    return Trace(line.style, "".join(paths), "".join(bands), dots)
