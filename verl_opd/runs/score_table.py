"""An evaluation as the table that `eval` prints and the report shows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from verl_opd.errors import printable
from verl_opd.runs.score_statistics import differ_beyond_noise, lower_limit, scale_of, upper_limit
from verl_opd.runs.scores import BASE, Evaluation, ModelScores

HEADINGS = (
    "Data source",
    "Model",
    "Prompts",
    "Score",
    "95% interval",
    "Gap closed",
    "Mean length",
    "Cut off",
    "Failed",
)


@dataclass(frozen=True)
class Row:
    source: str
    model: ModelScores
    prompts: int
    score: float | None
    interval: tuple[float, float] | None
    gap_closed: float | None

    def cells(self) -> list[str]:
        found = self.model.sources[self.source]
        return [
            printable(self.source),
            printable(self.model.name),
            f"{self.prompts:,}" if self.prompts else "",
            "" if self.score is None else f"{self.score:.3f}",
            "" if self.interval is None else "{:.3f} to {:.3f}".format(*self.interval),
            "" if self.gap_closed is None else f"{self.gap_closed:.0%}",
            f"{found.mean_length:,.1f}",
            f"{found.truncated_share:.0%}",
            f"{sum(found.failed.values()):,}",
        ]


@dataclass(frozen=True)
class _Prompts:
    """The mean score of each distinct prompt."""

    scored: dict[str, float]  # without the answers whose reward failed
    at_worst: dict[str, float]  # with those at the bottom of the scale
    at_best: dict[str, float]

    @property
    def score(self) -> float | None:
        return fmean(self.scored.values()) if self.scored else None

    def is_better_than(self, other: "_Prompts", candidates: int = 1) -> bool:
        """Whatever the failed answers would have scored."""
        shared = [prompt for prompt in self.at_worst if prompt in other.at_best]
        ours, theirs = ([scores[prompt] for prompt in shared] for scores in (self.at_worst, other.at_best))
        return sum(ours) > sum(theirs) and differ_beyond_noise(ours, theirs, candidates)


class _Source:
    """All models on one data source."""

    def __init__(self, evaluation: Evaluation, name: str) -> None:
        self.name, self._first_copies = name, evaluation.first_copies or {}
        self.models = [each for each in evaluation.models if name in each.sources]
        seen = [score for each in self.models for score in each.sources[name].extremes]
        self.scale = scale_of(seen or [0.0])
        self.base = self.prompts_of(each for each in self.models if each.name == BASE)
        self.teachers = self.prompts_of(each for each in self.models if each.is_teacher)

    def prompts_of(self, models: Iterable[ModelScores]) -> _Prompts:
        sums: dict[str, float] = defaultdict(float)
        scored: dict[str, int] = defaultdict(int)
        failed: dict[str, int] = defaultdict(int)
        for found in (model.sources[self.name] for model in models):
            for row in found.rows:
                prompt, failures = self._first_copies.get(row, row), found.failed.get(row, 0)
                sums[prompt] += found.by_prompt.get(row, 0.0) * (found.answers_per_row - failures)
                scored[prompt] += found.answers_per_row - failures
                failed[prompt] += failures
        at_worst, at_best = (
            {each: (sums[each] + failed[each] * end) / (scored[each] + failed[each]) for each in sums}
            for end in self.scale
        )
        return _Prompts({each: sums[each] / scored[each] for each in sums if scored[each]}, at_worst, at_best)


def rows_of(evaluation: Evaluation) -> list[Row]:
    rows = []
    for source in _sources(evaluation):
        start, goal, (lowest, highest) = source.base.score, source.teachers.score, source.scale
        for model in source.models:
            prompts, interval, closed = source.prompts_of([model]), None, None
            score = prompts.score
            if score is not None and evaluation.first_copies is not None:
                worst, best = list(prompts.at_worst.values()), list(prompts.at_best.values())
                interval = lower_limit(worst, lowest), upper_limit(best, highest)
            if score is not None and start is not None and goal is not None and goal > start and _is_checkpoint(model):
                closed = (score - start) / (goal - start)
            rows.append(Row(source.name, model, len(prompts.at_worst), score, interval, closed))
    return rows


def teachers_score(evaluation: Evaluation, source: str) -> float | None:
    """A mean over rows, as a run's validation is. Each counts with the teacher that it is routed to."""
    found = [each.sources[source] for each in evaluation.models if each.is_teacher and source in each.sources]
    scores = [score for each in found for score in each.by_prompt.values()]
    return fmean(scores) if scores else None


def verdicts(evaluation: Evaluation) -> list[str]:
    """For each data source, whether the teacher is better than the untrained student, and which student is best."""
    if evaluation.first_copies is None:
        return [
            "These scores were stored without a note of which rows repeat a prompt, so their noise is unknown. "
            "Run `verl-opd eval` again for intervals and comparisons."
        ]
    lines = [f"{source.name}: {line}" for source in _sources(evaluation) for line in _verdicts_on(source)]
    lines += [
        f"{model.name}: the reward of {model.failures:,} answer(s) failed. Its scores leave them out, and its "
        f"intervals and comparisons allow for any score in their place. The last failure: {model.last_failure}"
        for model in evaluation.models
        if model.failures
    ]
    return list(map(printable, lines))


def as_text(evaluation: Evaluation) -> str:
    table = [list(HEADINGS), *(row.cells() for row in rows_of(evaluation))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligned = [str.ljust] * 2 + [str.rjust] * (len(HEADINGS) - 2)
    lines = [
        "  ".join(align(cell, width) for align, cell, width in zip(aligned, cells, widths, strict=True))
        for cells in table
    ]
    return "\n".join([*lines, "", *verdicts(evaluation)]).rstrip()


def _verdicts_on(source: _Source) -> Iterable[str]:
    rows = len({row for model in source.models for row in model.sources[source.name].rows})
    if (distinct := len(source.prompts_of(source.models).at_worst)) < rows:
        yield f"its {rows:,} rows hold {distinct:,} distinct prompt(s), and each of those counts once."
    if source.base.scored and source.teachers.scored and not source.teachers.is_better_than(source.base):
        yield "the teacher is not better than the untrained student by more than noise."
    students = {each.name: source.prompts_of([each]) for each in source.models if not each.is_teacher}
    scores = {name: score for name, prompts in students.items() if (score := prompts.score) is not None}
    if scores and len(students) > 1:
        best = max(scores, key=lambda name: scores[name])
        others = [name for name in students if name != best]
        close = [name for name in others if not students[best].is_better_than(students[name], len(others))]
        lead = f"but its lead over {', '.join(close)} may be noise" if close else "by more than noise"
        yield f"the best student is {best}, {lead}."


def _sources(evaluation: Evaluation) -> list[_Source]:
    names = sorted({source for model in evaluation.models for source in model.sources})
    return [_Source(evaluation, name) for name in names]


def _is_checkpoint(model: ModelScores) -> bool:
    return not model.is_teacher and model.name != BASE
