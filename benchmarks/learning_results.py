"""The table and the picture of `learning.py`: means over the seeds, with 95% t intervals."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from learning_arms import PEER
from scipy import stats


@dataclass(frozen=True)
class Curve:
    """The steps with a score, and the tokens and CPU seconds up to each."""

    steps: list[int]
    scores: list[float]  # at temperature 1
    tokens: list[float]
    seconds: list[float]
    greedy: list[float] = field(default_factory=list)  # scores, if the task has them


def _mean(runs: list[Curve], quantity: str) -> np.ndarray:
    return np.mean([getattr(run, quantity) for run in runs], axis=0)


def _half_interval(runs: list[Curve], quantity: str = "scores") -> np.ndarray:
    return stats.t.ppf(0.975, len(runs) - 1) * stats.sem([getattr(run, quantity) for run in runs])


def _cell(runs: list[Curve], quantity: str, at: int) -> str:
    means = _mean(runs, quantity)
    return f"{means[at]:.3f} ± {_half_interval(runs, quantity)[at]:.3f}" if means.size else ""


def table(curves: dict[str, list[Curve]]) -> str:
    """An arm, the peer too, reaches the peer's last score at its first step whose mean is as high."""
    target = _mean(curves[PEER], "scores")[-1] if PEER in curves else np.inf
    lines = [f"| Arm | Step | Tokens | CPU seconds | Score | Greedy | {PEER}'s last score |", "|---" * 7 + "|"]
    for arm, runs in curves.items():
        steps, tokens, seconds, scores = (_mean(runs, each) for each in ("steps", "tokens", "seconds", "scores"))
        reached = next(iter(np.flatnonzero(scores >= target)), None)
        for at, step in enumerate(steps):
            cost, note = f"{tokens[at]:,.0f} | {seconds[at]:.1f}", "reached" if at == reached else ""
            scored = " | ".join(_cell(runs, quantity, at) for quantity in ("scores", "greedy"))
            lines.append(f"| {arm} | {step:.0f} | {cost} | {scored} | {note} |")
    return "\n".join(lines)


def draw(curves: dict[str, list[Curve]], student: float, teacher: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    labels = {"tokens": "Tokens sampled", "seconds": "CPU seconds, without start-up"}
    for axes, (along, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        for arm, runs in curves.items():
            spent, scores = np.r_[0, _mean(runs, along)], np.r_[student, _mean(runs, "scores")]
            half = np.r_[0, _half_interval(runs)]
            (line,) = axes.plot(spent, scores, "--" if arm == PEER else "-", marker=".", label=arm)
            axes.fill_between(spent, scores - half, scores + half, color=line.get_color(), alpha=0.12, lw=0)
        axes.axhline(teacher, color="grey", linestyle=":", label="the teacher")
        axes.set(xlabel=label, xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="Held-out score, with its 95% interval", ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
