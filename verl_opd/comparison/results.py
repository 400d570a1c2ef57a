"""Each arm's last value of one metric, over its seeds."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from verl_opd.comparison.arms import arms_of
from verl_opd.comparison.intervals import interval
from verl_opd.comparison.reading import DRAWN, FinishedRun, is_validation_score, read_runs
from verl_opd.errors import UserError, nearest, printable

_LOWER_IS_BETTER = re.compile(r"(?!val-core/).*[/_](kl|loss|nll)")
_LONGEST_LABEL = 60
_LARGEST = 1e150  # its square is still a float


@dataclass(frozen=True)
class Arm:
    name: str
    seeds: list[list[FinishedRun]]  # runs that drew the same count as one seed
    metric: str
    rank: int = 0  # from 1

    @property
    def label(self) -> str:
        """For a sentence."""
        return f"[{self.name}]" if len(self.name) <= _LONGEST_LABEL else f"[arm {self.rank}]"

    @property
    def runs(self) -> list[FinishedRun]:
        return [run for repeats in self.seeds for run in repeats]

    def steps_with(self, metric: str) -> list[int]:
        """Those at which every run has it, so that no point is a mean over fewer seeds."""
        return sorted(set.intersection(*(set(run.curves.get(metric, ())) for run in self.runs)))

    def at(self, step: int, metric: str) -> list[float]:
        """One value for each seed."""
        return [sum(run.curves[metric][step] for run in repeats) / len(repeats) for repeats in self.seeds]

    @property
    def step(self) -> int:
        return self.steps_with(self.metric)[-1]

    @property
    def scores(self) -> list[float]:
        return self.at(self.step, self.metric)

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def interval(self) -> tuple[float, float] | None:
        return interval(self.scores)


@dataclass(frozen=True)
class Comparison:
    metric: str
    arms: list[Arm]  # the best first
    passed_over: list[str]
    folder: Path  # the first of those given that holds a compared run

    @property
    def runs(self) -> list[FinishedRun]:
        return [run for arm in self.arms for run in arm.runs]


def lower_is_better(metric: str) -> bool:
    return bool(_LOWER_IS_BETTER.fullmatch(metric))


def compare(paths: Sequence[Path], metric: str | None = None) -> Comparison:
    finished, passed_over = read_runs(paths, metric)
    metric = metric or _default_metric(finished)
    runs = []
    for run in finished:
        if why := _why_it_has_no_value(run, metric):
            passed_over.append(f"The run {run.name} {why}")
        else:
            runs.append(run)
    arms = []
    for name, places in arms_of([run.settings for run in runs]).items() if runs else ():
        by_seeds = defaultdict(list)
        for place in places:
            by_seeds[runs[place].settings.seeds].append(runs[place])
        arm = Arm(name, list(by_seeds.values()), metric)
        if any(arm.steps_with(metric)) and all(abs(score) < _LARGEST for score in arm.scores):
            arms.append(arm)
        else:
            names = ", ".join(run.name for run in arm.runs)
            passed_over.append(f"The runs {names} are one arm, but have no last step in common with a finite {metric}.")
    if not arms:
        raise UserError("\n- ".join(["No run can be compared:", *map(printable, passed_over)]))
    arms.sort(key=lambda arm: arm.mean, reverse=not lower_is_better(metric))
    ranked = [replace(arm, rank=rank) for rank, arm in enumerate(arms, 1)]
    return Comparison(metric, ranked, passed_over, runs[0].given_as)


def _default_metric(runs: Sequence[FinishedRun]) -> str:
    """The validation score that most runs have. Earlier releases logged 0 where nothing scored the answers."""
    have = Counter(metric for run in runs for metric, curve in run.curves.items() if any(curve.values()))
    scores = [metric for metric, _ in have.most_common() if is_validation_score(metric)]
    return next((metric for metric in (*scores, *DRAWN) if metric in have), DRAWN[0])


def _why_it_has_no_value(run: FinishedRun, metric: str) -> str | None:
    if not (curve := run.curves.get(metric)):
        guess = nearest(metric, run.logged, cutoff=0) or ""
        ending = next((name for name in sorted(run.logged) if name.endswith(f"/{metric}")), guess)
        return f"lacks the metric {metric}." + (f" The nearest that it has is {ending}." if ending else "")
    step = max(curve)
    if not step:
        return f"has {metric} only from before its training. Set trainer.test_freq to validate as it trains."
    if not math.isfinite(curve[step]):
        return f"ends with {metric}={curve[step]}, in step {step:,}."
    return None
