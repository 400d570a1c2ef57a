"""Signs that a run went wrong: steps that were bad, and then the trends of `collapse`."""

import math
from collections.abc import Sequence

from verl_opd.report import collapse
from verl_opd.report.flags import Flag
from verl_opd.report.remedies import lower_rate
from verl_opd.report.runs import (
    ALL_MASKED,
    DIVERGED,
    GRADIENT_NORM,
    LOSS,
    REWARD_FAILURES,
    SKIPPED_UPDATES,
    ZERO_GRADIENT,
    Run,
)


def diagnose(runs: Sequence[Run]) -> list[tuple[Run, Flag]]:
    rules = (
        _weights_diverged,
        _loss_not_finite,
        _gradient_not_finite,
        _every_token_masked,
        _zero_gradient,
        _rewards_failed,
        *collapse.RULES,
    )
    return [(run, flag) for run in runs for rule in rules if (flag := rule(run))]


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
    return Flag(
        "Weights diverged", f"The run stopped at step {steps[0]:,}, and did not save them. {advice}", lower_rate(run)
    )


def _every_token_masked(run: Run) -> Flag | None:
    advice = "Look for empty answers, and loosen the thresholds that reject samples."
    return _skipped_for(run, ALL_MASKED, title="Every token masked", advice=advice)


def _zero_gradient(run: Run) -> Flag | None:
    advice = "If there are many, look for token weights of 0, or for prompts whose answers all get the same reward."
    return _skipped_for(run, ZERO_GRADIENT, title="Gradient of 0", advice=advice)


def _skipped_for(run: Run, metric: str, *, title: str, advice: str) -> Flag | None:
    steps = [step for step, count in run.series(metric) if count]
    if not steps:
        return None
    return Flag(title, f"An update was skipped for it at {len(steps):,} step(s), first at step {steps[0]:,}. {advice}")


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
    evidence = f"{subject} was NaN or infinite at {len(steps):,} step(s), first at step {steps[0]:,}."
    return Flag(title, f"{evidence} {advice}", lower_rate(run))
