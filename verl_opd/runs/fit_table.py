"""An evaluation's fit of each teacher to the untrained student: the table, its sentences, and its figures."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from verl_opd.errors import printable
from verl_opd.runs.ranking import Auroc, across_prompts, within_prompts
from verl_opd.runs.scores import FIT_MEANS, SAMPLING, AnswerFit, Evaluation, TeacherFit
from verl_opd.runs.text_table import Table

HEADINGS = (
    "Data source",
    "Teacher",
    "Answers",
    "KL",
    "Overlap",
    "Student mass",
    "Teacher mass",
    "AUROC",
    "95% interval",
    "By length",
)
_LOSS = "distillation.distillation_loss"
# Rules of thumb.
_LEAST_KL, _MOST_KL, _LEAST_OVERLAP, _LEAST_MASS = 0.01, 2.0, 0.5, 0.9
_DIGITS = 4  # of a log-ratio that are ranked, so that rounding errors do not order the answers of a perfect student


@dataclass(frozen=True)
class Row:
    source: str
    teacher: TeacherFit
    answers: list[AnswerFit]
    is_within_prompts: bool
    auroc: Auroc | None
    by_length: Auroc | None  # of ranking the shorter answer first

    def mean(self, name: str) -> float:
        """Over tokens, as in training."""
        total = math.fsum(getattr(answer, name) * answer.tokens for answer in self.answers)
        return total / sum(answer.tokens for answer in self.answers)

    def cells(self) -> list[str]:
        names = [printable(self.source), printable(self.teacher.name), f"{len(self.answers):,}"]
        means = [f"{max(0.0, self.mean(name)):.3f}" for name in FIT_MEANS[:4]]
        if not (self.auroc and self.by_length):
            return [*names, *means, "", "", ""]
        interval = f"{self.auroc.low:.2f} to {self.auroc.high:.2f}"
        return [*names, *means, f"{self.auroc.value:.2f}", interval, f"{self.by_length.value:.2f}"]

    def metrics(self) -> dict[str, float]:
        found = {"answers": float(len(self.answers))} | {name: self.mean(name) for name in FIT_MEANS}
        if self.auroc and self.by_length:
            name = "auroc" if self.is_within_prompts else "auroc_across_prompts"
            found |= {name: self.auroc.value, f"{name}/low": self.auroc.low, f"{name}/high": self.auroc.high}
            found[f"{name}/by_length"] = self.by_length.value
        return {f"fit/{self.source}/{name}": value for name, value in found.items()}


def fit_rows(evaluation: Evaluation) -> list[Row]:
    sources = sorted({source for fit in evaluation.fits for source in fit.sources})
    return [_row(evaluation, source, fit) for source in sources for fit in evaluation.fits if source in fit.sources]


def _row(evaluation: Evaluation, source: str, fit: TeacherFit) -> Row:
    prompts: dict[str, list[tuple[float, AnswerFit]]] = defaultdict(list)
    for answer in fit.sources[source]:
        if answer.score is not None:
            prompts[(evaluation.first_copies or {}).get(answer.row, answer.row)].append((answer.score, answer))
    is_within = not evaluation.is_greedy and 2 * sum(len(each) > 1 for each in prompts.values()) >= len(prompts)

    def auroc(figure_of: Callable[[AnswerFit], float]) -> Auroc | None:
        ranked = [[(score, figure_of(answer)) for score, answer in each] for each in prompts.values()]
        return within_prompts(ranked) if is_within else across_prompts(ranked)

    by_teacher = auroc(lambda answer: round(-answer.sampled_reverse_kl, _DIGITS))
    return Row(source, fit, fit.sources[source], is_within, by_teacher, auroc(lambda answer: -answer.tokens))


def fit_table(evaluation: Evaluation) -> Table | None:
    if not evaluation.fits:
        return None
    rows, first = fit_rows(evaluation), evaluation.fits[0]
    caption = (
        f"each teacher on the untrained student's answers, on its top {first.topk:,} at temperature "
        f"{first.temperature:g}. The warnings are rules of thumb"
    )
    teachers: dict[tuple[str, str], list[str]] = defaultdict(list)  # a sentence stands once, with all that it is about
    for row in rows:
        for note in (*_signs_of_trouble(row), *_on_the_ranking(row)):
            teachers[row.source, note].append(row.teacher.name)
    notes = [f"{source}, {' and '.join(names)}: {note}" for (source, note), names in teachers.items()]
    notes += [f"{fit.name}: {note}" for fit in evaluation.fits for note in _on_what_was_read(fit)]
    notes += _on_the_sampling(evaluation, rows)
    return Table("Fit", caption, HEADINGS, [row.cells() for row in rows], list(map(printable, notes)))


def fit_metrics(evaluation: Evaluation) -> dict[str, dict[str, float]]:
    """By teacher."""
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for row in fit_rows(evaluation):
        metrics[row.teacher.name] |= row.metrics()
    return dict(metrics)


def _signs_of_trouble(row: Row) -> Iterator[str]:
    if row.mean("topk_reverse_kl") < _LEAST_KL:
        yield f"the KL is below {_LEAST_KL}, so the student already writes like this teacher, and has little to learn."
        return
    if row.mean("topk_reverse_kl") > _MOST_KL or row.mean("overlap_ratio") < _LEAST_OVERLAP:
        yield (
            f"with a KL above {_MOST_KL:g} or an overlap below {_LEAST_OVERLAP}, the two write very differently. Check "
            "the teacher's chat template, and train on its own answers first (`verl-opd generate`)."
        )
    if row.teacher.by_bytes:  # its tail also holds whatever the cells cannot place
        return
    if row.mean("teacher_mass") < _LEAST_MASS:
        yield f"the top k holds under {_LEAST_MASS:.0%} of the teacher's own mass. Raise {_LOSS}.topk."
    elif row.mean("student_mass") < _LEAST_MASS:
        yield (
            f"the top k holds under {_LEAST_MASS:.0%} of the student's mass, so the whole KL is larger. Train with "
            f"{_LOSS}.tail=sampled or support=full."
        )


def _on_the_ranking(row: Row) -> Iterator[str]:
    scores = {answer.score for answer in row.answers} - {None}
    if not scores:
        yield "there is no AUROC, since no answer has a reward."
    elif len(scores) == 1:
        yield f"there is no AUROC, since every answer scores {scores.pop():g}."
    elif not (row.auroc and row.by_length):
        differing = "answers to one prompt" if row.is_within_prompts else "prompts"
        yield f"there is no AUROC, since no two {differing} differ in their score."
    elif row.mean("topk_reverse_kl") < _LEAST_KL:
        return
    elif row.auroc.high < 0.5:
        yield "the teacher favours the student's wrong answers over its right ones. Try another teacher."
    elif row.auroc.low <= 0.5:
        yield f"these {row.auroc.prompts:,} prompt(s) do not show that the teacher favours right answers."
    elif max(row.by_length.value, 1 - row.by_length.value) >= row.auroc.value:
        yield "length alone tells right from wrong as well as the teacher does, so its AUROC may only reflect length."


def _on_what_was_read(fit: TeacherFit) -> Iterator[str]:
    if fit.failure:
        yield f"its fit was not measured. {fit.failure}"
    for why, count in fit.left_out.items():
        yield f"{count:,} answer(s) are left out. {why}"
    if fit.by_bytes and fit.sources:
        yield (
            "it is compared by bytes, as in training, with the target nearest to the student that its scores allow. "
            "So its KL is a low estimate, and its figures cannot be set against those of a teacher compared by ids."
        )


def _on_the_sampling(evaluation: Evaluation, rows: list[Row]) -> Iterator[str]:
    facts = ["These answers are greedy, and training samples its own."] * bool(rows and evaluation.is_greedy)
    if any(row.auroc and not row.is_within_prompts for row in rows):
        facts.append("The AUROC compares answers to different prompts, so it also reflects how hard those are.")
    if facts:
        yield " ".join([*facts, f"Set {SAMPLING}.n=8 and {SAMPLING}.temperature=1."])
