"""Finds the finished runs behind the paths that were given, and says why it passes over the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from verl_opd.comparison.costs import COST_METRICS, Costs, costs_of
from verl_opd.comparison.settings import Settings, settings_of_run
from verl_opd.config.comparable_scores import Conditions, conditions_of
from verl_opd.errors import UserError
from verl_opd.report.runs import (
    DIVERGED,
    ENTROPY,
    LENGTH,
    LOSS,
    REWARD,
    TEACHER_KL,
    VALIDATION_SCORE,
    distinct_names,
    reading_run,
)
from verl_opd.runs.folder import Launch, RunFolder
from verl_opd.runs.outline import Outline
from verl_opd.runs.scores import select

TRAINING_KL = "actor/distillation/topk_reverse_kl"
DRAWN = (TEACHER_KL, TRAINING_KL, REWARD, LOSS, LENGTH, ENTROPY)  # after the validation scores, and in this order
_EPOCH = "training/epoch"
_KEPT = {*DRAWN, *COST_METRICS, DIVERGED, _EPOCH}


@dataclass(frozen=True)
class FinishedRun:
    name: str
    given_as: Path  # its folder, or that of its sweep
    last_step: int
    curves: dict[str, dict[int, float]]  # by metric and step
    logged: set[str]  # the names of all its metrics
    settings: Settings
    conditions: Conditions  # of its last validation
    costs: Costs


def read_runs(paths: Sequence[Path], metric: str | None) -> tuple[list[FinishedRun], list[str]]:
    """The runs, and a sentence for each that is passed over."""
    found: dict[Path, tuple[Path, Path]] = {}
    runs, passed_over = [], []
    for given, folder in ((path, folder) for path in paths for folder in _run_folders(path)):
        if folder.resolve() in found:
            passed_over.append(f"{folder} was given twice, and counts once.")
        found.setdefault(folder.resolve(), (given, folder))
    for name, (given, folder) in zip(distinct_names(list(found)), found.values(), strict=True):
        try:
            with reading_run(folder):
                runs.append(_read(name, given, folder, metric))
        except UserError as error:
            passed_over.append(str(error))
    return runs, passed_over


def _holds_a_run(folder: Path) -> bool:
    return any(path.exists() for path in (RunFolder(folder).launches_path, RunFolder(folder).steps_path))


def _run_folders(path: Path) -> list[Path]:
    """A sweep's folder stands for its trials, also for one that failed before it wrote a record."""
    try:
        inside = [each for each in sorted(path.iterdir()) if _holds_a_run(each) or (each / "config.yaml").exists()]
        return [path] if _holds_a_run(path) or not inside else inside
    except OSError:  # reading it will say why
        return [path]


def _read(name: str, given: Path, folder: Path, metric: str | None) -> FinishedRun:
    logged: set[str] = set()

    def kept(metrics: dict[str, float]) -> dict[str, float]:
        logged.update(metrics)
        return {
            key: value for key, value in metrics.items() if key == metric or key in _KEPT or is_validation_score(key)
        }

    outline, launches = Outline(RunFolder(folder), kept), RunFolder(folder).launches()
    if not launches and outline.last_step is None:
        raise UserError(f"{folder} holds no run of verl-opd.")
    if not launches:
        raise UserError(f"The run in {folder} is damaged: launches.jsonl, which has its settings, is missing or cut.")
    curves = {key: dict(outline.series(key)) for key in outline.metric_names()}
    last = outline.last_step or 0
    if curves.get(DIVERGED, {}).get(last):
        raise UserError(f"The run in {folder} is unfinished: it diverged in step {last:,}, which no mean shows.")
    if last < (end := _planned_end(launches[-1], curves.get(_EPOCH, {}))):
        raise UserError(f"The run in {folder} is unfinished: it has done {last:,} of {end:,} steps.")
    trained = list(_launches_that_trained(launches, last))
    if not trained:
        raise UserError(f"The run in {folder} has trained no step.")
    # An earlier release could be killed between saving a step and recording it.
    recorded = {*outline.step_numbers(), *(launch.step for launch in trained)}
    if lost := next((step for step in range(trained[0].step + 1, last) if step not in recorded), None):
        raise UserError(f"The run in {folder} is damaged: steps.jsonl has no readable record of step {lost:,}.")
    validated_again = [
        each for each in launches if each.step == last and select(each.config, "trainer.val_before_train")
    ]
    conditions = conditions_of([*trained, *validated_again][-1].config)
    settings = settings_of_run(trained, folder)
    return FinishedRun(name, given, last, curves, logged, settings, conditions, costs_of(trained, curves, last))


def is_validation_score(metric: str) -> bool:
    return metric.startswith("val-core/") and bool(VALIDATION_SCORE.fullmatch(metric))


def _launches_that_trained(launches: Sequence[Launch], last_step: int) -> Iterator[Launch]:
    """Not one that found nothing left to do, nor one whose steps a later launch did again."""
    for number, launch in enumerate(launches):
        if launch.step < min([last_step, *(later.step for later in launches[number + 1 :])]):
            yield launch


def _planned_end(launch: Launch, epochs: dict[int, float]) -> int:
    config = launch.config
    if recorded := select(config, "verl_opd.last_step"):
        return int(recorded)
    # Earlier releases stored only the schedule's length, in updates. The epochs may run out before it does.
    mode = select(config, "trainer.v1.trainer_mode")
    updates = select(config, "actor_rollout_ref.actor.optim.total_training_steps") or 0
    steps = select(config, "trainer.total_training_steps")
    steps = steps or updates // (select(config, f"trainer.v1.{mode}.parameter_sync_step") or 1)
    per_epoch = next((step // int(after) for (step, now), (_, after) in pairwise(epochs.items()) if after > now), 0)
    return int(min(steps, per_epoch * (select(config, "trainer.total_epochs") or 0) or math.inf))
