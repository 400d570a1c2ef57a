"""The table and the picture of `learning.py`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PEER = "TRL"


@dataclass(frozen=True)
class Curve:
    steps: list[int]
    scores: list[float]
    training_seconds: list[float]
    answer_seconds: float  # what `generate` took before the first step

    @property
    def seconds(self) -> list[float]:
        return np.add(self.training_seconds, self.answer_seconds).tolist()


def _spread(values: Sequence[float], digits: int) -> str:
    return f"{np.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _share_of_peers_seconds(curve: Curve, peers: list[Curve], seconds: list[float]) -> str:
    """Up to the first score that is at least the mean of the peer's last."""
    target, budget = np.mean([each.scores[-1] for each in peers]), np.mean([each.seconds[-1] for each in peers])
    reached = (spent for spent, score in zip(seconds, curve.scores, strict=True) if score >= target - 1e-9)
    return next((f"{spent / budget:.2f}" for spent in reached), "never")


def table(curves: dict[str, list[Curve]]) -> str:
    lines = []
    for arm, runs in curves.items():
        cells = {
            "Arm": arm,
            "Last score": _spread([run.scores[-1] for run in runs], 2),
            "Mean of all scores after step 0": _spread([np.mean(run.scores[1:]) for run in runs], 2),
            "CPU seconds of training": _spread([run.training_seconds[-1] for run in runs], 0),
            "Of `generate`": f"{np.mean([run.answer_seconds for run in runs]):.0f}",
        }
        if peers := curves.get(PEER):
            shares = [_share_of_peers_seconds(run, peers, run.seconds) for run in runs]
            cells[f"Share of {PEER}'s seconds to reach its last score, by seed"] = ", ".join(shares)
            shares = [_share_of_peers_seconds(run, peers, run.training_seconds) for run in runs]
            cells["Without `generate`"] = ", ".join(shares)
        lines.append(f"| {' | '.join(cells.values())} |")
    return "\n".join([f"| {' | '.join(cells)} |", "|---" * len(cells) + "|", *lines])


def draw(curves: dict[str, list[Curve]], teachers_score: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    labels = {"steps": "Steps", "seconds": "CPU seconds, with generate and without start-up"}
    for axes, (along, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        for arm, runs in curves.items():
            x, scores = np.mean([getattr(run, along) for run in runs], axis=0), np.array([run.scores for run in runs])
            (line,) = axes.plot(x, scores.mean(axis=0), "--" if arm == PEER else "-", marker=".", label=arm)
            axes.fill_between(x, scores.min(axis=0), scores.max(axis=0), color=line.get_color(), alpha=0.12, lw=0)
        axes.axhline(teachers_score, color="grey", linestyle=":", label="the teacher")
        axes.set(xlabel=label, ylim=(0, 1.02), xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Held-out score: mean, lowest and highest")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
