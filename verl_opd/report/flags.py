"""Signs that a run went wrong. A rule looks for bad steps, or compares the run's first steps with its last."""

import math
from collections.abc import Container
from dataclasses import dataclass
from statistics import fmean

from verl_opd.objectives.horizons import REPEATED, TRUNCATED
from verl_opd.report.formatting import short_number
from verl_opd.report.runs import (
    ALL_MASKED,
    DIVERGED,
    ENTROPY,
    GRADIENT_NORM,
    LENGTH,
    LOSS,
    REWARD_FAILURES,
    SKIPPED_UPDATES,
    ZERO_GRADIENT,
    Run,
)

_LENGTH_GROWTH = 2.0
_TRUNCATED_SHARE = 0.5
_TRUNCATED_GROWTH = 0.25
_REPEATED_SHARE = 0.2
# Both must hold: a base model that learns from a confident teacher loses most of its entropy, and is well.
_ENTROPY_SHARE_LEFT = 0.25
_ENTROPY_NATS = 0.1


@dataclass(frozen=True)
class Flag:
    title: str
    detail: str


def flags(run: Run) -> list[Flag]:
    rules = (
        _weights_diverged,
        _loss_not_finite,
        _gradient_not_finite,
        _every_token_masked,
        _zero_gradient,
        _rewards_failed,
        _length_explosion,
        _answers_loop,
        _entropy_collapse,
    )
    return [flag for rule in rules if (flag := rule(run))]


def _loss_not_finite(run: Run) -> Flag | None:
    advice = "Resume from an earlier checkpoint with a lower learning rate."
    return _not_finite(run, LOSS, title="Loss not finite", subject="It", advice=advice)


def _gradient_not_finite(run: Run) -> Flag | None:
    if run.series(SKIPPED_UPDATES):
        advice = "Those updates were skipped. If there are many, lower the learning rate and check the rewards."
    else:  # a release that did not count them left the skipping to verl
        advice = (
            "FSDP skips such an update. Megatron applies it, unless it has a loss scaler, and that ruins the weights. "
            "Resume from a checkpoint before that step."
        )
    return _not_finite(run, GRADIENT_NORM, title="Gradient not finite", subject="Its norm", advice=advice)


def _weights_diverged(run: Run) -> Flag | None:
    steps = [step for step, value in run.series(DIVERGED) if value]
    if not steps:
        return None
    advice = "Resume from an earlier checkpoint with a lower learning rate."
    return Flag("Weights diverged", f"The run stopped at step {steps[0]:,}, and did not save them. {advice}")


def _every_token_masked(run: Run) -> Flag | None:
    steps = [step for step, count in run.series(ALL_MASKED) if count]
    if not steps:
        return None
    return Flag(
        "Every token masked",
        f"An update was skipped for it at {len(steps):,} step(s), first at step {steps[0]:,}. Look for empty answers, "
        "and loosen the thresholds that reject samples.",
    )


def _zero_gradient(run: Run) -> Flag | None:
    steps = [step for step, count in run.series(ZERO_GRADIENT) if count]
    if not steps:
        return None
    return Flag(
        "Gradient of 0",
        f"An update was skipped for it at {len(steps):,} step(s), first at step {steps[0]:,}. If there are many, look "
        "for token weights of 0, or for prompts whose answers all get the same reward.",
    )


def _rewards_failed(run: Run) -> Flag | None:
    counts = {step: count for step, count in run.series(REWARD_FAILURES) if count}
    if not counts:
        return None
    return Flag(
        "Rewards failed",
        f"{sum(counts.values()):,.0f} answer(s) got no reward, first at step {min(counts):,}, and are left out of the "
        "reward's curve. The run's notices.jsonl has the first failure.",
    )


def _not_finite(run: Run, metric: str, *, title: str, subject: str, advice: str) -> Flag | None:
    steps = [step for step, value in run.series(metric) if not math.isfinite(value)]
    if not steps:
        return None
    return Flag(title, f"{subject} was NaN or infinite at {len(steps):,} step(s), first at step {steps[0]:,}. {advice}")


def _length_explosion(run: Run) -> Flag | None:
    evidence = []
    exploded, cut = False, run.steps_under_a_horizon()
    if (length := _start_and_end(run, LENGTH, cut)) and length[1] >= _LENGTH_GROWTH * length[0] > 0:
        evidence.append(f"Mean length went from {short_number(length[0])} to {short_number(length[1])} tokens.")
        exploded = True
    if (truncated := _start_and_end(run, TRUNCATED, cut)) and truncated[1] >= _TRUNCATED_SHARE:
        evidence.append(f"{truncated[1]:.0%} of answers hit the length limit, against {truncated[0]:.0%} at the start.")
        exploded |= truncated[1] - truncated[0] >= _TRUNCATED_GROWTH
    if not evidence:
        return None
    advice = (
        "Read the samples: if they repeat or run on past the answer, check that the student learns to stop; "
        "if they are still reasoning, they may need a higher data.max_response_length."
    )
    return Flag("Length explosion" if exploded else "Answers are cut off", " ".join([*evidence, advice]))


def _answers_loop(run: Run) -> Flag | None:
    repeated = _start_and_end(run, REPEATED)
    if repeated is None or repeated[1] < _REPEATED_SHARE:
        return None
    return Flag(
        "Answers loop",
        f"{repeated[1]:.0%} of answers end by repeating themselves, against {repeated[0]:.0%} at the start. Read the "
        "samples. Mix in forward KL, which teaches stopping, or cut the loops short with distillation.horizon.",
    )


def _entropy_collapse(run: Run) -> Flag | None:
    entropy = _start_and_end(run, ENTROPY)
    if entropy is None or entropy[1] >= min(_ENTROPY_NATS, _ENTROPY_SHARE_LEFT * entropy[0]):
        return None
    return Flag(
        "Entropy collapse",
        f"Entropy fell from {short_number(entropy[0])} to {short_number(entropy[1])} nats, so the student samples "
        "almost the same answer every time. If the task has more than one good answer, lower the learning rate or "
        "mix in forward KL.",
    )


def _start_and_end(run: Run, metric: str, left_out: Container[int] = ()) -> tuple[float, float] | None:
    """Means over the first and the last tenth of the run, within 3 to 50 steps, so that one odd batch is no alarm."""
    values = [value for step, value in run.series(metric) if math.isfinite(value) and step not in left_out]
    if len(values) < 2:
        return None
    window = min(max(len(values) // 10, 3), 50, len(values) // 2)
    return fmean(values[:window]), fmean(values[-window:])
