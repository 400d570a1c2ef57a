"""A long run in little memory: chosen metrics as columns, and where in `steps.jsonl` to find the rest."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import msgspec

from verl_opd.runs.folder import RunFolder, Step, check_format_version, merged, parse_record, parse_step
from verl_opd.runs.json_lines import read_lines


class _SampleSplit(msgspec.Struct):
    split: str


class _PositionKL(msgspec.Struct):
    kl: list[float]


class _Line(msgspec.Struct):
    """The decoder skips what is not named here, and the tokens are nine tenths of a line."""

    version: int
    step: int
    metrics: dict[str, float | str]
    samples: list[_SampleSplit]
    position_kl: _PositionKL | None


_DECODER = msgspec.json.Decoder(_Line)


@dataclass(frozen=True)
class SkimmedStep:
    """A line of `steps.jsonl` without its tokens."""

    step: int
    metrics: dict[str, float]
    splits: set[str]  # those that it has samples of
    has_position_kl: bool


def skim(line: bytes, path: Path) -> SkimmedStep | None:
    """None for half a line."""
    try:
        found = _DECODER.decode(line)
    except ValueError:  # msgspec refuses NaN and lone surrogates, which Python's own parser reads
        record = parse_record(line, path)
        if record is None:
            return None
        step = parse_step(record)
        by_position = bool(step.position_kl and step.position_kl.kl)
        return SkimmedStep(step.step, step.metrics, {sample.split for sample in step.samples}, by_position)
    check_format_version(found.version, path)
    return SkimmedStep(
        found.step,
        {name: float(value) for name, value in found.metrics.items()},
        {sample.split for sample in found.samples},
        bool(found.position_kl and found.position_kl.kl),
    )


class _Column:
    """A number for each of some steps, in order of step, at 16 bytes each."""

    def __init__(self) -> None:
        self.steps, self.values = array("q"), array("d")

    def put(self, step: int, value: float = 0.0) -> None:
        self.drop_after(step - 1)
        self.steps.append(step)
        self.values.append(value)

    def drop_after(self, step: int) -> None:
        if self.steps and self.steps[-1] > step:
            kept = bisect_right(self.steps, step)
            del self.steps[kept:], self.values[kept:]


class Outline:
    """The same history as `RunFolder.steps`, from one pass that holds one line at a time."""

    def __init__(self, folder: RunFolder, choose: Callable[[dict[str, float]], Mapping[str, float]]) -> None:
        """`choose` takes the metrics of a line, and returns those to keep."""
        self._path = folder.steps_path
        self._line_steps, self._line_offsets = array("q"), array("q")  # a step may have several lines
        self._metrics: defaultdict[str, _Column] = defaultdict(_Column)
        self._sampled: defaultdict[str, _Column] = defaultdict(_Column)
        self._with_position_kl = _Column()
        for offset, line in read_lines(self._path):
            if found := skim(line, self._path):
                self._add(found, offset, choose(found.metrics))

    def _add(self, found: SkimmedStep, offset: int, metrics: Mapping[str, float]) -> None:
        if self._line_steps and self._line_steps[-1] > found.step:  # a resume went back
            kept = bisect_right(self._line_steps, found.step)
            del self._line_steps[kept:], self._line_offsets[kept:]
            for column in (*self._metrics.values(), *self._sampled.values(), self._with_position_kl):
                column.drop_after(found.step)
        self._line_steps.append(found.step)
        self._line_offsets.append(offset)
        for name, value in metrics.items():
            self._metrics[name].put(found.step, value)
        for split in found.splits:
            self._sampled[split].put(found.step)
        if found.has_position_kl:
            self._with_position_kl.put(found.step)

    @property
    def last_step(self) -> int | None:
        return self._line_steps[-1] if self._line_steps else None

    def step_numbers(self) -> list[int]:
        return list(dict.fromkeys(self._line_steps))

    def metric_names(self) -> list[str]:
        return [name for name, column in self._metrics.items() if column.steps]

    def series(self, metric: str) -> Iterator[tuple[int, float]]:
        """(step, value) wherever the metric was logged, finite or not."""
        column = self._metrics.get(metric, _Column())
        return zip(column.steps, column.values, strict=True)

    def ends_with_metric(self, metric: str) -> list[Step]:
        return self._ends(self._metrics.get(metric, _Column()))

    def ends_with_samples(self, split: str) -> list[Step]:
        return self._ends(self._sampled.get(split, _Column()))

    def ends_with_position_kl(self) -> list[Step]:
        return self._ends(self._with_position_kl)

    def _ends(self, column: _Column) -> list[Step]:
        """The first and the last of the column's steps, read whole; only one if they are the same."""
        return [self._whole(step) for step in sorted({*column.steps[:1], *column.steps[-1:]})]

    def _whole(self, step: int) -> Step:
        offsets = self._line_offsets[bisect_left(self._line_steps, step) : bisect_right(self._line_steps, step)]
        with open(self._path, "rb") as file:
            records = []
            for offset in offsets:
                file.seek(offset)
                records.append(parse_record(file.readline(), self._path))
        if not all(record and record["step"] == step for record in records):
            raise OSError(f"{self._path} was replaced while it was being read")
        return reduce(merged, (parse_step(record) for record in records if record))
