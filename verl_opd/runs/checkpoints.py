"""Which checkpoints a run has written whole, how each validated, and which of them `keep_best` may delete."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from verl_opd.runs.folder import FORMAT_VERSION, check_format_version
from verl_opd.whole_file import replace_when_whole

_VERL_TRACKER = "latest_checkpointed_iteration.txt"


def _write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_when_whole(path) as draft:
        draft.write_text(text)


def _write_versioned(path: Path, content: Mapping[str, Any]) -> None:
    _write_whole(path, json.dumps({"version": FORMAT_VERSION, **content}, indent=1))


def _read_versioned(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    content: dict[str, Any] = json.loads(path.read_text())
    check_format_version(content.pop("version", None), path)
    return content


@dataclass
class Progress:
    """The cumulative counts, which are part of each checkpoint."""

    gradient_steps: int = 0
    tokens: int = 0

    def save(self, checkpoint: Path) -> None:
        _write_versioned(checkpoint / "opd_progress.json", asdict(self))

    @classmethod
    def load(cls, checkpoint: Path) -> "Progress":
        """A checkpoint of stock verl has none, and counts from 0."""
        return cls(**(_read_versioned(checkpoint / "opd_progress.json") or {}))


class CheckpointLedger:
    def __init__(self, run_folder: str | os.PathLike[str]) -> None:
        self._folder = Path(run_folder)
        self._file = self._folder / "checkpoints.json"
        saved = _read_versioned(self._file) or {"checkpoints": []}
        # Validation metrics by step, the last one written last.
        self._metrics: dict[int, dict[str, float]] = {each["step"]: each["metrics"] for each in saved["checkpoints"]}

    def path(self, step: int) -> Path:
        return self._folder / f"global_step_{step}"

    @property
    def latest(self) -> int | None:
        return next(reversed(self._metrics), None)

    def repair_tracker(self) -> None:
        """verl empties its note of the latest checkpoint before writing it, and cannot resume if killed in between."""
        tracker = self._folder / _VERL_TRACKER
        if tracker.exists() and not tracker.read_text().strip():
            if self.latest is None:
                tracker.unlink()
            else:
                _write_whole(tracker, str(self.latest))

    def disown_all(self) -> None:
        """A run that starts afresh did not write what is in its folder."""
        self._metrics = {}

    def add(self, step: int) -> None:
        """Call once the checkpoint is whole."""
        self._metrics.pop(step, None)
        self._metrics[step] = {}
        self._save()

    def note_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        if step == self.latest:
            self._metrics[step] = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
            self._save()

    def best(self, metric: str, count: int, lowest: bool) -> list[int]:
        """Of equals, the later one wins."""
        sign = 1 if lowest else -1
        scored = [step for step, metrics in self._metrics.items() if metric in metrics]
        return sorted(scored, key=lambda step: (sign * self._metrics[step][metric], -step))[:count]

    def keep_only(self, steps: list[int]) -> None:
        """Deletes this run's other checkpoints, except the latest."""
        for step in set(self._metrics) - {*steps, self.latest}:
            # Without metrics, a checkpoint that a kill left half deleted can never count as the best.
            self._metrics[step] = {}
            self._save()
            shutil.rmtree(self.path(step), ignore_errors=True)
            del self._metrics[step]
            self._save()

    def _save(self) -> None:
        entries = [{"step": step, "metrics": metrics} for step, metrics in self._metrics.items()]
        _write_versioned(self._file, {"checkpoints": entries})
