"""An evaluation as the table that `eval` prints and the report shows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from verl_opd.errors import printable
from verl_opd.runs.fit_table import fit_metrics, fit_table
from verl_opd.runs.pass_table import pass_metrics, pass_table
from verl_opd.runs.score_statistics import PromptScores, scale_of
from verl_opd.runs.scores import BASE, Evaluation, ModelScores
from verl_opd.runs.text_table import Table, aligned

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


class _Source:
    """All models on one data source."""

    def __init__(self, evaluation: Evaluation, name: str) -> None:
        self.name, self._first_copies = name, evaluation.first_copies or {}
        self.models = [each for each in evaluation.models if name in each.sources]
        seen = [score for each in self.models for score in each.sources[name].extremes]
        self.scale = scale_of(seen or [0.0])
        self.base = self.prompts_of(each for each in self.models if each.name == BASE)
        self.teachers = self.prompts_of(each for each in self.models if each.is_teacher)

    def prompts_of(self, models: Iterable[ModelScores]) -> PromptScores:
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
        return PromptScores({each: sums[each] / scored[each] for each in sums if scored[each]}, at_worst, at_best)


def rows_of(evaluation: Evaluation) -> list[Row]:
    rows = []
    for source in _sources(evaluation):
        start, goal = source.base.score, source.teachers.score
        for model in source.models:
            prompts, interval, closed = source.prompts_of([model]), None, None
            score = prompts.score
            if score is not None and evaluation.first_copies is not None:
                interval = prompts.interval(source.scale)
            if score is not None and start is not None and goal is not None and goal > start and model.is_checkpoint:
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


def further_tables(evaluation: Evaluation) -> list[Table]:
    return [table for table in (pass_table(evaluation), fit_table(evaluation)) if table]


def as_text(evaluation: Evaluation) -> str:
    scores = [*aligned(HEADINGS, [row.cells() for row in rows_of(evaluation)]), "", *verdicts(evaluation)]
    return "\n\n".join(["\n".join(scores).rstrip(), *(table.as_text() for table in further_tables(evaluation))])


def metrics_by_model(evaluation: Evaluation) -> dict[str, dict[str, float]]:
    """verl's, with pass@k and each teacher's fit."""
    metrics = {model.name: model.metrics for model in evaluation.models}
    for name, more in (*pass_metrics(evaluation).items(), *fit_metrics(evaluation).items()):
        metrics[name] = metrics.get(name, {}) | more
    return metrics


def _verdicts_on(source: _Source) -> Iterable[str]:
    rows = len({row for model in source.models for row in model.sources[source.name].rows})
    if (distinct := len(source.prompts_of(source.models).at_worst)) < rows:
        yield f"its {rows:,} rows hold {distinct:,} distinct prompt(s), and each of those counts once."
    teachers = {each.name: source.prompts_of([each]) for each in source.models if each.is_teacher}
    are_rivals = sum(len(each.at_worst) for each in teachers.values()) > len(source.teachers.at_worst)
    for name, prompts in teachers.items() if are_rivals else [("", source.teachers)]:
        if source.base.scored and prompts.scored and not prompts.is_better_than(source.base):
            yield f"{f'the teacher {name}'.rstrip()} is not better than the untrained student by more than noise."
    students = {each.name: source.prompts_of([each]) for each in source.models if not each.is_teacher}
    scores = {name: score for name, prompts in students.items() if (score := prompts.score) is not None}
    if scores and len(students) > 1:
        best = max(scores, key=lambda name: scores[name])
        others = [name for name in students if name != best]
        close = [name for name in others if not students[best].is_better_than(students[name], len(others))]
        lead = f"but its lead over {', '.join(close)} may be noise" if close else "by more than noise"
        yield f"the best student is {best}, {lead}."


def _sources(evaluation: Evaluation) -> list[_Source]:
    return [_Source(evaluation, name) for name in evaluation.sources]
