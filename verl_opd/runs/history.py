"""Keeps each run's records apart from those of the folder's earlier runs, and of its evaluations."""

import itertools
import shutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from verl_opd.runs.checkpoints import LEDGER_FILE, TRACKER_FILE, CheckpointLedger
from verl_opd.runs.resume import Checkpoint, own_checkpoints
from verl_opd.runs.scores import SCORES_FOLDER

_RECORDS = ("report.html", "steps.jsonl", "launches.jsonl", TRACKER_FILE, LEDGER_FILE)


def open_run(folder: Path, checkpoint: Checkpoint | None) -> None:
    """Makes the folder that of a run which goes on from `checkpoint`. Call it with the lock held."""
    ledger = CheckpointLedger(folder)
    is_here = checkpoint and checkpoint.path.resolve() == ledger.path(checkpoint.step).resolve()
    if not (checkpoint and is_here and checkpoint.step in [own.step for own in own_checkpoints(ledger)]):
        records = [path for name in _RECORDS if (path := folder / name).exists()]
        # Scores that precede the folder's first run are those of its untrained student and its teachers.
        if (folder / SCORES_FOLDER).exists() and (folder / "launches.jsonl").exists():
            records.append(folder / SCORES_FOLDER)
        if any(path.name != LEDGER_FILE for path in records):
            earlier = _new_dated_folder(folder / "earlier")
            for path in records:
                path.rename(earlier / path.name)
            with suppress(FileNotFoundError):  # a copy, since this launch's command may name it
                shutil.copy(folder / "config.yaml", earlier)
        ledger.disown_all()
    if checkpoint and is_here:
        ledger.go_on_from(checkpoint.step)


def open_evaluation(folder: Path) -> Path:
    return _new_dated_folder(folder / "evaluations")


def _new_dated_folder(parent: Path) -> Path:
    now = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    name = now
    for number in itertools.count(2):
        try:
            (parent / name).mkdir(parents=True)
            break
        except FileExistsError:
            name = f"{now}_{number}"
    return parent / name
