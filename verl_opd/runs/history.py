"""Keeps each run's checkpoints and records apart from those of the folder's earlier runs, and of its evaluations."""

import itertools
import re
import shutil
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import LEDGER_FILE, TRACKER_FILE, CheckpointLedger, Move
from verl_opd.runs.resume import Checkpoint, finished_checkpoints
from verl_opd.runs.scores import SCORES_FOLDER

EARLIER_FOLDER = "earlier"
_RECORDS = ("report.html", "steps.jsonl", "launches.jsonl", "notices.jsonl", ".held_step.jsonl", TRACKER_FILE)
CONFIG_FILE = "config.yaml"  # only ever copied, since this launch's command may name it
_STEP = re.compile(r"global_step_(\d+)")


def in_the_way(folder: Path, start: Checkpoint | None) -> list[Checkpoint]:
    """What a run that goes on from `start` moves to `earlier/`: the later steps of its own run, or all of another."""
    ledger = CheckpointLedger(folder)
    after = start.step if start and belongs_to_run(ledger, start) else -1
    staying = {ledger.half_written, start.step if start and _is_here(ledger, start) else None}
    found = (Checkpoint(path) for path in folder.glob("global_step_*") if _STEP.fullmatch(path.name))
    return sorted((each for each in found if each.step > after and each.step not in staying), key=lambda c: c.step)


def open_run(folder: Path, start: Checkpoint | None) -> None:
    """Makes the folder that of a run which goes on from `start`. Call it with the lock held."""
    ledger = CheckpointLedger(folder)
    here = start if start and _is_here(ledger, start) else None
    _finish_move(ledger, staying=here.path.name if here else None)
    if (half := ledger.half_written) is not None and not (here and here.step == half):
        ledger.clear(half)  # a run that is killed often would fill `earlier/` with these
    displaced = in_the_way(folder, start)
    if here and belongs_to_run(ledger, here):
        _go_back(ledger, here.step, displaced)
        return
    _start_anew(ledger, displaced)
    if here:
        ledger.go_on_from(here.step)


def make_way(ledger: CheckpointLedger, step: int) -> None:
    """Before a save. Someone may have put a checkpoint there since the launch."""
    if ledger.path(step).exists() and step not in (ledger.unfinished, *ledger.steps):
        _move(ledger, [ledger.path(step).name], _new_earlier(ledger.folder, copies=()), disowned=())
    ledger.clear(step)


def _is_here(ledger: CheckpointLedger, checkpoint: Checkpoint) -> bool:
    return checkpoint.path.resolve() == ledger.path(checkpoint.step).resolve()


def belongs_to_run(ledger: CheckpointLedger, checkpoint: Checkpoint) -> bool:
    return _is_here(ledger, checkpoint) and checkpoint.step in [each.step for each in finished_checkpoints(ledger)]


def _go_back(ledger: CheckpointLedger, step: int, later: Sequence[Checkpoint]) -> None:
    """The run keeps its records, and the steps that it leaves behind get a copy."""
    if not later:
        ledger.go_on_from(step)
        return
    folder, steps = ledger.folder, [each.step for each in later]
    has_runs_checkpoint = any(each.step in steps for each in finished_checkpoints(ledger))
    earlier = _new_earlier(folder, copies=(*_RECORDS, LEDGER_FILE, CONFIG_FILE) if has_runs_checkpoint else ())
    scores = [
        str(file.relative_to(folder))
        for file in (folder / SCORES_FOLDER).glob("*.json")
        if {f'"{each.path.name}"' for each in later} & set(re.findall(r'"\w+"', file.read_text(errors="replace")))
    ]
    ledger.go_on_from(step)
    _move(ledger, [*(each.path.name for each in later), *scores], earlier, disowned=steps)


def _start_anew(ledger: CheckpointLedger, checkpoints: Sequence[Checkpoint]) -> None:
    folder = ledger.folder
    names = [name for name in _RECORDS if (folder / name).exists()] + [each.path.name for each in checkpoints]
    # Scores that precede the folder's first run are those of its untrained student and its teachers.
    if (folder / SCORES_FOLDER).exists() and (checkpoints or "launches.jsonl" in names):
        names.append(SCORES_FOLDER)
    # Beside a ledger that lists nothing, the checkpoints would be nobody's.
    copies = (CONFIG_FILE, LEDGER_FILE) if ledger.steps else (CONFIG_FILE,)
    _move(ledger, names, _new_earlier(folder, copies) if names else folder, disowned=ledger.steps)


def _new_earlier(folder: Path, copies: Iterable[str]) -> Path:
    earlier = _new_dated_folder(folder / EARLIER_FOLDER)
    for name in copies:
        if (folder / name).exists():
            shutil.copy(folder / name, earlier)
    return earlier


def _move(ledger: CheckpointLedger, names: list[str], to: Path, disowned: Iterable[int]) -> None:
    """One write of the ledger gives them all up. After a kill, the next launch moves the rest."""
    ledger.begin_move(Move(names, str(to.relative_to(ledger.folder))), disowned)
    _finish_move(ledger)


def _finish_move(ledger: CheckpointLedger, staying: str | None = None) -> None:
    if not (move := ledger.moving):
        return
    for name in move.names:
        source, target = ledger.folder / name, ledger.folder / move.to / name
        if name == staying or not source.exists():
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():  # a relative one would lead nowhere from there
                target.unlink(missing_ok=True)
                target.symlink_to(source.resolve())
                source.unlink()
            else:
                source.rename(target)
        except OSError as error:
            text = (
                f"{source} cannot be moved to {target.parent} ({error.strerror}). Move it yourself, and launch again."
            )
            raise UserError(text) from None
    ledger.end_move()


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
