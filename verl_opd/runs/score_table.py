"""An evaluation as the table that `eval` prints and the report shows."""

from dataclasses import dataclass
from statistics import fmean

from verl_opd.runs.score_statistics import differ_beyond_noise, interval
from verl_opd.runs.scores import BASE, Evaluation, ModelScores

HEADINGS = ("Data source", "Model", "Prompts", "Score", "95% interval", "Gap closed", "Mean length", "Cut off")


@dataclass(frozen=True)
class Row:
    source: str
    model: ModelScores
    score: float | None
    interval: tuple[float, float] | None
    gap_closed: float | None

    def cells(self) -> list[str]:
        found = self.model.sources[self.source]
        return [
            self.source,
            self.model.name,
            f"{len(found.by_prompt):,}" if found.by_prompt else "",
            "" if self.score is None else f"{self.score:.3f}",
            "" if self.interval is None else "{:.3f} to {:.3f}".format(*self.interval),
            "" if self.gap_closed is None else f"{self.gap_closed:.0%}",
            f"{found.mean_length:,.1f}",
            f"{found.truncated_share:.0%}",
        ]


def rows_of(evaluation: Evaluation) -> list[Row]:
    rows = []
    for source in _sources(evaluation):
        base, teacher = _pooled(evaluation, source, teachers=False), _pooled(evaluation, source, teachers=True)
        has_gap = bool(base and teacher) and fmean(teacher.values()) > fmean(base.values())
        for model in (each for each in evaluation.models if source in each.sources):
            found = model.sources[source]
            scores = list(found.by_prompt.values())
            if not scores:
                rows.append(Row(source, model, None, None, None))
                continue
            closed = None
            if has_gap and _is_checkpoint(model):
                start = fmean(base.values())
                closed = (fmean(scores) - start) / (fmean(teacher.values()) - start)
            rows.append(Row(source, model, fmean(scores), interval(scores, found.answers), closed))
    return rows


def teachers_score(evaluation: Evaluation, source: str) -> float | None:
    """Each prompt counts with the teacher that it is routed to."""
    scores = _pooled(evaluation, source, teachers=True)
    return fmean(scores.values()) if scores else None


def verdicts(evaluation: Evaluation) -> list[str]:
    """For each data source, whether the teacher is better than the untrained student, and which student is best."""
    lines = []
    for source in _sources(evaluation):
        base, teacher = _pooled(evaluation, source, teachers=False), _pooled(evaluation, source, teachers=True)
        if base and teacher and not _is_better(teacher, base):
            lines.append(f"{source}: the teacher is not better than the untrained student by more than noise.")
        students = {
            each.name: each.sources[source].by_prompt
            for each in evaluation.models
            if not each.is_teacher and source in each.sources and each.sources[source].by_prompt
        }
        if len(students) > 1:
            best = max(students, key=lambda name: fmean(students[name].values()))
            close = [name for name in students if name != best and not _is_better(students[best], students[name])]
            lead = f"but its lead over {', '.join(close)} may be noise" if close else "by more than noise"
            lines.append(f"{source}: the best student is {best}, {lead}.")
    return lines


def as_text(evaluation: Evaluation) -> str:
    table = [list(HEADINGS), *(row.cells() for row in rows_of(evaluation))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligned = [str.ljust] * 2 + [str.rjust] * (len(HEADINGS) - 2)
    lines = [
        "  ".join(align(cell, width) for align, cell, width in zip(aligned, cells, widths, strict=True))
        for cells in table
    ]
    return "\n".join([*lines, "", *verdicts(evaluation)]).rstrip()


def _sources(evaluation: Evaluation) -> list[str]:
    return sorted({source for model in evaluation.models for source in model.sources})


def _is_checkpoint(model: ModelScores) -> bool:
    return not model.is_teacher and model.name != BASE


def _pooled(evaluation: Evaluation, source: str, teachers: bool) -> dict[str, float]:
    """The scores of all teachers, or of the untrained student."""
    models = [each for each in evaluation.models if (each.is_teacher if teachers else each.name == BASE)]
    return {
        row: score for each in models if source in each.sources for row, score in each.sources[source].by_prompt.items()
    }


def _is_better(first: dict[str, float], second: dict[str, float]) -> bool:
    shared = [row for row in first if row in second]
    ours, theirs = ([scores[row] for row in shared] for scores in (first, second))
    return sum(ours) > sum(theirs) and differ_beyond_noise(ours, theirs)
