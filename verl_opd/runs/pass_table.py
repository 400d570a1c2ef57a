"""An evaluation's pass@k: the table, its sentences, and its figures for `--json`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from verl_opd.errors import printable
from verl_opd.runs.pass_at_k import are_right_or_wrong, best_of_k, sizes_up_to
from verl_opd.runs.score_statistics import PromptScores, scale_of
from verl_opd.runs.scores import BASE, SAMPLING, Evaluation, SourceScores
from verl_opd.runs.text_table import Table

_TITLE, _CAPTION = "pass@k", "the chance that at least one of k answers is right, with its 95% interval"
_SHOWN_FACTOR = 4  # between the columns' k


class _Source:
    """All models on one data source. The answers to all copies of a prompt are that prompt's."""

    def __init__(self, evaluation: Evaluation, name: str) -> None:
        self.name, self._first_copies = name, evaluation.first_copies or {}
        found = {model.name: model.sources[name] for model in evaluation.models if name in model.sources}
        self._found = {model: each for model, each in found.items() if each.by_answer}
        self.models = list(self._found)
        seen = {score for each in self._found.values() for scores in each.by_answer.values() for score in scores}
        self.is_graded = not are_right_or_wrong(seen)
        self.scale = scale_of(seen) if self.is_graded else (0.0, 1.0)
        counts = (count for each in self._found.values() for count in self._answers_asked(each).values())
        self.largest_k = min(counts, default=1)

    def _answers_asked(self, found: SourceScores) -> dict[str, int]:
        copies = Counter(self._first_copies.get(row, row) for row in found.rows)
        return {prompt: count * found.answers_per_row for prompt, count in copies.items()}

    def label(self, k: int) -> str:
        return f"{'best' if self.is_graded else 'pass'}@{k}"

    def at(self, model: str, k: int) -> PromptScores:
        found, scores = self._found[model], defaultdict[str, list[float]](list)
        for row, values in found.by_answer.items():
            scores[self._first_copies.get(row, row)] += [x if self.is_graded else float(x == 1) for x in values]
        scored = {prompt: best_of_k(values, min(k, len(values))) for prompt, values in scores.items()}
        at_worst, at_best = (
            {
                prompt: best_of_k(scores[prompt] + [end] * (asked - len(scores[prompt])), k)
                for prompt, asked in self._answers_asked(found).items()
            }
            for end in self.scale
        )
        return PromptScores(scored, at_worst, at_best)

    def figures(self, model: str, k: int) -> tuple[float, float, float]:
        prompts = self.at(model, k)
        return fmean(prompts.scored.values()), *prompts.interval(self.scale)


def pass_table(evaluation: Evaluation) -> Table | None:
    """None if some prompt of each data source has only one answer."""
    if not (sources := _sources(evaluation)):
        return None
    if evaluation.is_greedy:
        why = f"Greedy answers to a prompt are all alike. Sample them: {SAMPLING}.temperature=1, with a top_k of -1."
        return Table(_TITLE, "not given", (), [], [why])
    shown = {source: sizes_up_to(source.largest_k, _SHOWN_FACTOR) for source in sources}
    columns = sorted({(source.is_graded, k, source.label(k)) for source in sources for k in shown[source]})
    rows = []
    for source in sources:
        for model in source.models:
            cells = {
                source.label(k): "{:.3f} ({:.3f} to {:.3f})".format(*source.figures(model, k)) for k in shown[source]
            }
            rows.append([printable(source.name), printable(model), *(cells.get(name, "") for *_, name in columns)])
    notes = [printable(f"{source.name}: {note}") for source in sources for note in _notes_on(source, evaluation)]
    return Table(_TITLE, _CAPTION, ["Data source", "Model", *(name for *_, name in columns)], rows, notes)


def pass_metrics(evaluation: Evaluation) -> dict[str, dict[str, float]]:
    """By model."""
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for source in [] if evaluation.is_greedy else _sources(evaluation):
        for model in source.models:
            for k in sizes_up_to(source.largest_k):
                name = f"eval/{source.name}/{source.label(k)}"
                metrics[model] |= zip((name, f"{name}/low", f"{name}/high"), source.figures(model, k), strict=True)
    return dict(metrics)


def _sources(evaluation: Evaluation) -> list[_Source]:
    sources = (_Source(evaluation, name) for name in evaluation.sources)
    return [source for source in sources if source.largest_k > 1]


def _notes_on(source: _Source, evaluation: Evaluation) -> Iterator[str]:
    if source.is_graded:
        yield (
            "its scores are graded, so the table gives best@k, the expected best score of k answers. For pass@k, have "
            "the reward function also return an `acc` of 0 or 1."
        )
    if BASE not in source.models:
        return
    k, names = source.largest_k, [each.name for each in evaluation.models if each.is_checkpoint]
    one_before, k_before = source.at(BASE, 1), source.at(BASE, k)
    for name in (name for name in names if name in source.models):
        one, of_k = source.at(name, 1), source.at(name, k)
        if not k_before.is_better_than(of_k, len(names)) or fmean(one.scored.values()) < fmean(
            one_before.scored.values()
        ):
            continue
        change = "raises" if one.is_better_than(one_before) else "keeps"
        yield (
            f"{name} has lost diversity. It {change} {source.label(1)} ({one_before.score:.3f} to {one.score:.3f}), "
            f"and lowers {source.label(k)} ({k_before.score:.3f} to {of_k.score:.3f}) by more than noise. If you "
            "sample several answers, or go on with RL, try an earlier checkpoint or "
            "distillation.distillation_loss.loss_mode=mixed_kl."
        )
