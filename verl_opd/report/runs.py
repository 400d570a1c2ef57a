"""A run as the report sees it: a name, its steps, and its metrics as series."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError
from verl_opd.runs.folder import Launch, RunFolder, Step

LOSS = "actor/distillation/loss"
REWARD = "critic/score/mean"
TEACHER_KL = "val-aux/teacher_kl"
LENGTH = "response_length/mean"
TRUNCATED = "actor/distillation/truncated_share"
ENTROPY = "actor/entropy"
GRADIENT_STEPS = "training/gradient_steps"
TOKENS = "training/tokens"
VALIDATION_SCORE = re.compile(r"val-core/(?P<source>.+)/(?P<kind>acc|reward)/mean@(?P<samples>\d+)")


@dataclass(frozen=True)
class Run:
    index: int  # picks its colour
    name: str
    steps: list[Step]
    launch: Launch | None  # the latest

    def series(self, metric: str) -> list[tuple[int, float]]:
        """(step, value) wherever the metric was logged, finite or not."""
        return [(step.step, step.metrics[metric]) for step in self.steps if metric in step.metrics]

    def finite_values(self, metric: str) -> list[float]:
        return [value for _, value in self.series(metric) if math.isfinite(value)]

    def gradient_steps(self) -> dict[int, float] | None:
        """The gradient steps done by each step; None if the run trained without logging them."""
        if self.steps[-1].step > 0 and not self.finite_values(GRADIENT_STEPS):
            return None
        done = 0.0
        by_step = {}
        for step in self.steps:
            logged = step.metrics.get(GRADIENT_STEPS, math.nan)
            by_step[step.step] = done = logged if math.isfinite(logged) else done
        return by_step

    def setting(self, key: str) -> Any:
        """A dotted key of the latest launch's config, or None."""
        value: Any = self.launch.config if self.launch else None
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value


def load_runs(folders: Sequence[Path]) -> list[Run]:
    if not folders:
        raise UserError("A report needs at least one run folder.")
    given = {Path(folder).resolve(): Path(folder) for folder in folders}
    names = _distinct_names(list(given))
    return [_load_run(index, names[index], folder) for index, folder in enumerate(given.values())]


def _load_run(index: int, name: str, folder: Path) -> Run:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Pass the trainer.default_local_dir of a run.")
    run_folder = RunFolder(folder)
    try:
        steps, launches = run_folder.steps(), run_folder.launches()
    except OSError as error:
        raise UserError(f"Cannot read the run in {folder}: {error}. Check its permissions.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The run in {folder} has a record that verl-opd did not write ({error!r}). Remove the edited line."
        ) from error
    if not steps and launches:
        raise UserError(f"The run in {folder} has not finished a step or a validation yet. Try again when it has.")
    if not steps:
        inside = sorted(path.parent for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/steps.jsonl"))
        example = f", such as {inside[0]}" if inside else ""
        raise UserError(f"{folder} holds no run of verl-opd. Pass a run's trainer.default_local_dir{example}.")
    return Run(index, name, steps, launches[-1] if launches else None)


def _distinct_names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]
