"""Fills an empty folder with a whole model, or leaves it as it was."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError

# Inside the folder, which may be a mount point. What a SIGKILL leaves is thus found by the next export.
_DRAFT = "unfinished"
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def require_empty(folder: Path, but: str | None = None) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name a new or an empty one.")
    names = sorted(set(os.listdir(folder)) - {but}) if folder.is_dir() else []
    if names == [_DRAFT]:
        raise UserError(f"{folder / _DRAFT} is from an export that is running, or was killed. If it was, delete that.")
    if names:
        raise UserError(f"{folder} is not empty: it holds {names[0]}. Name a new or an empty folder.")


def require_room(folder: Path, size: int) -> None:
    """Some network file systems report no size at all."""
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < size:
        raise UserError(
            f"The model takes {size / 2**30:,.2f} GiB, and the disk of {folder.parent} has {disk.free / 2**30:,.2f} "
            "GiB free. Make room, or name a folder on another disk."
        )


@contextmanager
def filled_when_whole(folder: Path) -> Iterator[Path]:
    """Yields a folder to write to. Its files move into `folder` if the block succeeds, the config last."""
    draft = folder / _DRAFT
    with _signals_raise(), ExitStack() as undo:
        for new in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
            undo.callback(_remove_if_empty, new)
            new.mkdir(exist_ok=True)
        draft.mkdir()  # of two exports to one folder, only one gets past this
        undo.callback(_remove, draft)
        require_empty(folder, but=_DRAFT)
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with open(file, "rb") as stream:  # a network's disk may report a quota only now
                os.fsync(stream.fileno())
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            undo.callback(_remove, folder / path.name)
            path.rename(folder / path.name)
        draft.rmdir()
        undo.pop_all()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _signals_raise() -> Iterator[None]:
    """Only the first one does, so that no other cuts the clearing up short. One that was ignored stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {each: signal.getsignal(each) for each in _ENDING if is_main and signal.getsignal(each) != signal.SIG_IGN}

    def end(number: int, frame: Any) -> None:
        for each in before:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    try:
        for each in before:
            signal.signal(each, end)
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler or signal.SIG_DFL)
