"""Where the time of a run's steps went."""

from dataclasses import dataclass

from verl_opd.report.runs import STEP_SECONDS, TIMED_PARTS, VALIDATION_SECONDS, Run


@dataclass(frozen=True)
class Part:
    name: str
    colour: int
    seconds: float  # for each step, on average
    share: float


def time_by_part(run: Run) -> list[Part]:
    """verl times validation apart from the step. What no timer covers is "other"."""
    if not (steps := run.finite_values(STEP_SECONDS)):
        return []
    seconds = {name: sum(run.finite_values(metric)) / len(steps) for metric, name in TIMED_PARTS.items()}
    inside = sum(seconds.values()) - seconds[TIMED_PARTS[VALIDATION_SECONDS]]
    seconds["other"] = max(0.0, sum(steps) / len(steps) - inside)
    total = sum(seconds.values())
    return [Part(name, index, spent, spent / total) for index, (name, spent) in enumerate(seconds.items()) if spent > 0]
