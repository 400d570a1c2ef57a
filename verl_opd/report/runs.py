"""A run as the report sees it: a name, its metrics as series, and the few steps that are shown whole."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError
from verl_opd.objectives.horizons import HORIZON, REPEATED, TRUNCATED
from verl_opd.objectives.logged import PREFIX
from verl_opd.runs.folder import Launch, RunFolder, Step
from verl_opd.runs.outline import Outline
from verl_opd.runs.score_table import teachers_score
from verl_opd.runs.scores import Evaluation, evaluations_in, select, settings_of

LOSS = "actor/distillation/loss"
REWARD = "critic/score/mean"
TEACHER_KL = "val-aux/teacher_kl"
LENGTH = "response_length/mean"
DRIFT = "training/drift_kl"
ENTROPY = "actor/entropy"
STUDENT_MASS, TEACHER_MASS = "actor/distillation/student_mass", "actor/distillation/teacher_mass"
SAMPLER_GAP = "training/rollout_probs_diff_mean"
GRADIENT_STEPS = "training/gradient_steps"
TOKENS = "training/tokens"
GRADIENT_NORM = "actor/grad_norm"
ALL_MASKED = "training/updates_all_masked"
ZERO_GRADIENT = "training/updates_zero_gradient"
REWARD_FAILURES = "training/reward_failures"
DIVERGED = "training/weights_diverged"
SKIPPED_UPDATES = "training/skipped_updates"
ON_POLICY_LOSS, GIVEN_LOSS, GIVEN_NLL = "on_policy/loss", "off_policy/loss", "off_policy/nll"
SCHEDULED_SHARE = "off_policy/scheduled_share"
VALIDATION_SCORE = re.compile(r"val-core/(?P<source>.+)/(?P<kind>acc|reward)/mean@(?P<samples>\d+)")
TEACHERS_KL = re.compile(r"teacher/(?P<name>.+)/topk_reverse_kl")
LOGGED = re.compile(f"{PREFIX}(?P<name>.+)")
CUSTOM_FUNCTIONS = {f"actor/distillation/token_{slot}": slot for slot in ("advantage", "weight", "loss")}
STEP_SECONDS, VALIDATION_SECONDS = "timing_s/step", "timing_s/testing"
TIMED_PARTS = {
    "timing_s/gen": "rollouts",
    "timing_s/teacher": "teacher",
    "timing_s/update_actor": "update",
    "timing_s/old_log_prob": "old log-probs",
    "timing_s/ref": "reference",
    "timing_s/update_weights": "sending weights",
    "timing_s/save_checkpoint": "saving",
    VALIDATION_SECONDS: "validation",
}
# A step logs about a hundred metrics. Only these, the validation scores and each teacher's KL are kept in memory.
_SHOWN = {LOSS, REWARD, TEACHER_KL, LENGTH, TRUNCATED, ENTROPY, GRADIENT_STEPS, TOKENS, GRADIENT_NORM}
_SHOWN |= {ALL_MASKED, DIVERGED, SKIPPED_UPDATES, ON_POLICY_LOSS, GIVEN_LOSS, GIVEN_NLL, SCHEDULED_SHARE}
_SHOWN |= {HORIZON, REPEATED, DRIFT, STUDENT_MASS, TEACHER_MASS, SAMPLER_GAP}
_SHOWN |= {ZERO_GRADIENT, REWARD_FAILURES, *CUSTOM_FUNCTIONS, *TIMED_PARTS, STEP_SECONDS}


@dataclass(frozen=True)
class Run:
    index: int  # picks its colour
    name: str
    outline: Outline
    last_step: int
    launch: Launch | None  # the latest
    evaluations: list[Evaluation]
    # Of the steps that have each of these, the first and the last.
    with_validation_samples: list[Step]
    with_training_samples: list[Step]
    with_given_samples: list[Step]
    with_position_kl: list[Step]

    def series(self, metric: str) -> list[tuple[int, float]]:
        """(step, value) wherever the metric was logged, finite or not."""
        return list(self.outline.series(metric))

    def finite_values(self, metric: str) -> list[float]:
        return [value for _, value in self.outline.series(metric) if math.isfinite(value)]

    def steps_under_a_horizon(self) -> set[int]:
        whole = self.setting("data.max_response_length") or math.inf
        return {step for step, tokens in self.outline.series(HORIZON) if tokens < whole}

    def gradient_steps(self) -> dict[int, float] | None:
        """The gradient steps done by each step; None if the run trained without logging them."""
        logged = {step: count for step, count in self.outline.series(GRADIENT_STEPS) if math.isfinite(count)}
        if self.last_step > 0 and not logged:
            return None
        done = 0.0
        by_step = {}
        for step in self.outline.step_numbers():
            by_step[step] = done = logged.get(step, done)
        return by_step

    def switch(self) -> int | None:
        """The last step that could have given answers, if the run went on without them."""
        last = max((step for step, share in self.outline.series(SCHEDULED_SHARE) if share), default=None)
        return last if last is not None and last < self.last_step else None

    def teachers_score(self, source: str) -> float | None:
        """From the latest evaluation that had this run's teachers, and validated as this run does."""
        settings = settings_of(self.launch.config) if self.launch else None
        scores = (teachers_score(each, source) for each in reversed(self.evaluations) if each.settings == settings)
        return next((score for score in scores if score is not None), None)

    def setting(self, key: str) -> Any:
        """A dotted key of the latest launch's config, or None."""
        return select(self.launch.config, key) if self.launch else None


def load_runs(folders: Sequence[Path]) -> list[Run]:
    if not folders:
        raise UserError("A report needs at least one run folder.")
    given = {Path(folder).resolve(): Path(folder) for folder in folders}
    names = distinct_names(list(given))
    return [_load_run(index, names[index], folder) for index, folder in enumerate(given.values())]


@contextmanager
def reading_run(folder: Path) -> Iterator[None]:
    """Turns whatever a folder that is missing, unreadable or damaged raises into a message."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Pass the trainer.default_local_dir of a run.")
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read the run in {folder}: {error}. Check its permissions.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"The run in {folder} has a record that verl-opd did not write ({error!r}). Remove the edited line."
        ) from error


def _load_run(index: int, name: str, folder: Path) -> Run:
    run_folder = RunFolder(folder)
    with reading_run(folder):
        outline, launches = Outline(run_folder, _shown_metrics), run_folder.launches()
        evaluations = evaluations_in(folder)
        ends = *map(outline.ends_with_samples, ("val", "train", "given")), outline.ends_with_position_kl()
    if outline.last_step is None and launches and not evaluations:
        raise UserError(f"The run in {folder} has not finished a step or a validation yet. Try again when it has.")
    if outline.last_step is None and not evaluations:
        inside = sorted(path.parent for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/steps.jsonl"))
        example = f", such as {inside[0]}" if inside else ""
        raise UserError(f"{folder} holds no run of verl-opd. Pass a run's trainer.default_local_dir{example}.")
    return Run(index, name, outline, outline.last_step or 0, launches[-1] if launches else None, evaluations, *ends)


def _shown_metrics(metrics: dict[str, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in metrics.items()
        if name in _SHOWN
        or name.startswith(PREFIX)
        or (name.startswith("val-aux/") and "/pass@" in name)
        or (name.startswith("val-core/") and VALIDATION_SCORE.fullmatch(name))
        or (name.startswith("teacher/") and TEACHERS_KL.fullmatch(name))
    }


def distinct_names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]
