"""One run at a time in a run folder. The system holds the lock for the launching process, so it ends with it."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from verl_opd.errors import UserError

_PATIENCE_SECONDS = 2  # another launch's guards may be trying the lock just now
_BEAT_SECONDS, _MISSED_BEATS = 5.0, 4


def _lock(folder: Path, seconds: float) -> FileLock:
    # A soft lock is a file's mere existence, which would outlast a run that was killed on another host.
    return FileLock(folder / ".lock", timeout=seconds, fallback_to_soft=False)


def in_use_message(folder: Path) -> str:
    return (
        f"Another run is using trainer.default_local_dir={folder}. Wait for it to end, or give this one a folder of "
        "its own with trainer.experiment_name."
    )


def is_in_use(folder: Path) -> bool:
    lock = _lock(folder, 0)
    try:
        if Path(lock.lock_file).exists():
            lock.acquire()
            lock.release()
    except OSError as error:
        return isinstance(error, Timeout)
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock(folder, _PATIENCE_SECONDS))
        except Timeout:
            raise UserError(in_use_message(folder)) from None
        except (OSError, NotImplementedError):
            stack.enter_context(_with_a_heartbeat(folder))
        yield


@contextmanager
def _with_a_heartbeat(folder: Path) -> Iterator[None]:
    """For a file system without locks. A live run keeps rewriting this file, and a killed one leaves it still."""
    file, has_ended = folder / ".heartbeat", threading.Event()
    with suppress(FileNotFoundError):
        seen = file.read_bytes()
        for _ in range(_MISSED_BEATS):
            time.sleep(_BEAT_SECONDS)
            if file.read_bytes() != seen:
                raise UserError(in_use_message(folder))

    def beat() -> None:
        while not has_ended.wait(_BEAT_SECONDS):
            with suppress(OSError):  # a full disk must not end the beats for good
                file.write_text(str(time.time_ns()))

    file.touch()
    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        file.unlink(missing_ok=True)
