"""Which checkpoints a run has written whole, how each validated, and which of them may be deleted."""

import math
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from verl_opd.runs.versioned import read_versioned, write_versioned, write_whole

LEDGER_FILE = "checkpoints.json"
TRACKER_FILE = "latest_checkpointed_iteration.txt"  # verl's


@dataclass
class Entry:
    step: int
    metrics: dict[str, float] = field(default_factory=dict)  # the finite ones of its validation
    conditions: dict[str, Any] | None = None  # of that validation; earlier releases stored none


@dataclass(frozen=True)
class Move:
    """Files and folders that the run has given up, and where they go. All are relative to the run folder."""

    names: list[str]
    to: str


@dataclass
class _Stored:
    checkpoints: list[Entry]
    unfinished: int | None = None
    moving: Move | None = None


class CheckpointLedger:
    """What takes more than one step on the disk is noted here first, so that a kill leaves nothing in doubt."""

    def __init__(self, run_folder: str | os.PathLike[str]) -> None:
        self.folder = Path(run_folder)
        self._file = self.folder / LEDGER_FILE
        cost = "the run then resumes from its newest checkpoint, and no longer deletes those that it has"
        saved = read_versioned(self._file, _Stored, cost) or _Stored([])
        self._entries: dict[int, Entry] = {each.step: each for each in saved.checkpoints}
        self.unfinished: int | None = saved.unfinished  # the step that is being written or deleted
        self.moving: Move | None = saved.moving

    def path(self, step: int) -> Path:
        return self.folder / f"global_step_{step}"

    @property
    def exists(self) -> bool:
        return self._file.exists()

    @property
    def entries(self) -> list[Entry]:
        """The last one written comes last."""
        return list(self._entries.values())

    @property
    def steps(self) -> list[int]:
        return list(self._entries)

    @property
    def latest(self) -> int | None:
        return next(reversed(self._entries), None)

    @property
    def half_written(self) -> int | None:
        """The step at which a kill left half a save. verl writes `data.pt` after the weights."""
        step = self.unfinished
        return None if step is None or (self.path(step) / "data.pt").exists() else step

    @property
    def tracked(self) -> int | None:
        """verl's note of the latest step. verl empties it before writing it, so a kill may leave it empty."""
        if self.moving and TRACKER_FILE in self.moving.names:
            return None
        try:
            step = int((self.folder / TRACKER_FILE).read_text())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        return None if step == self.half_written else step

    def go_on_from(self, step: int) -> None:
        """Makes it the latest, even if the run had got further before. Deleted checkpoints no longer count as best."""
        write_whole(self.folder / TRACKER_FILE, str(step))
        if step == self.unfinished:  # verl had finished it
            self.add(step)
        if step in self._entries:
            others = {each: entry for each, entry in self._entries.items() if each != step and self.path(each).exists()}
            self._entries = others | {step: self._entries[step]}
            self._save()

    def begin_move(self, move: Move, disowned: Iterable[int]) -> None:
        for step in disowned:
            self._entries.pop(step, None)
        self.moving, self.unfinished = move, None
        self._save()

    def end_move(self) -> None:
        self.moving = None
        self._save()

    def clear(self, step: int) -> None:
        """Deletes a checkpoint, or half a save. What a kill leaves at that step from here on is never resumed."""
        self._entries.pop(step, None)
        self.unfinished = step
        self._save()
        (self.path(step) / "data.pt").unlink(missing_ok=True)  # first, since it marks a save that had got to its end
        shutil.rmtree(self.path(step), ignore_errors=True)

    def add(self, step: int) -> None:
        """Call once the checkpoint is whole."""
        self._entries.pop(step, None)
        self._entries[step], self.unfinished = Entry(step), None
        self._save()

    def note_validation(self, step: int, metrics: Mapping[str, float], conditions: dict[str, Any]) -> None:
        if step == self.latest:
            finite = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
            self._entries[step] = Entry(step, finite, conditions)
            self._save()

    def delete(self, steps: Iterable[int]) -> None:
        """Only this run's checkpoints, and never the latest."""
        for step in set(steps) & set(self.steps[:-1]):
            self.clear(step)
            self.unfinished = None
            self._save()

    def keep_latest(self, role: str, count: int) -> None:
        """Deletes the `actor` or `critic` of this run's older checkpoints, as verl does within one launch."""
        folders = [folder for step in self._entries if (folder := self.path(step) / role).exists()]
        for folder in folders[:-count]:
            shutil.rmtree(folder, ignore_errors=True)

    def _save(self) -> None:
        write_versioned(self._file, asdict(_Stored(self.entries, self.unfinished, self.moving)))
