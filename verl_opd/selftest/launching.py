"""Runs the real `main_ppo` as a child that leaves no process and no file behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.wording import as_literal, both_ends
from verl_opd.errors import UserError, printable
from verl_opd.secrecy import hide_in_text

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_NOTICES = 0.25, 60
_SECONDS_FOR_A_CLUSTER = 5  # to end the workers of a job whose driver is gone
_SHOWN_LINES = 60
_TEMPORARY = ("TMPDIR", "RAY_TMPDIR")
# Libraries are loaded from these, which a machine may forbid in /tmp.
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


class LaunchFailed(UserError):
    pass


@dataclass(frozen=True)
class Folders:
    shared: Path  # every node sees it
    local: Path  # private, with a path short enough for Ray's sockets


@contextmanager
def temporary_folders(run_folder: Path, keep: bool) -> Iterator[Folders]:
    """The shared one lies where the user's run would. Within them, a signal unwinds the program."""
    parent = next(each for each in (run_folder, *run_folder.parents) if each.is_dir())
    shared = parent / f"verl-opd-selftest-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        for number in _STOPS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        try:
            shared.mkdir()
        except OSError as error:
            raise UserError(
                f"The selftest cannot write in {printable(parent)} ({error.strerror}). Set trainer.default_local_dir "
                "to a folder that all nodes can write."
            ) from None
        if not keep:
            stack.callback(shutil.rmtree, shared, ignore_errors=True)
        os.makedirs(for_ray := os.environ.get("RAY_TMPDIR", "/tmp"), exist_ok=True)
        local = tempfile.TemporaryDirectory(prefix="opd", dir=for_ray)
        yield Folders(shared, Path(stack.enter_context(local)))


def _stop(number: int, frame: FrameType | None) -> None:
    for each in _STOPS:
        signal.signal(each, signal.SIG_IGN)  # a second one would cut the cleaning short
    raise SystemExit(128 + number)


def launch(name: str, config: DictConfig, folders: Folders, starts_ray: bool) -> None:
    """A Ray that is running already keeps its own logs and caches."""
    OmegaConf.save(config, folders.local / f"{name}.yaml")
    hydra = [
        f"--config-path={folders.local}",
        f"--config-name={name}",
        f"hydra.run.dir='{as_literal(str(folders.local))}'",
    ]
    variables = {"HF_DATASETS_CACHE": str(folders.shared / "datasets"), "PYTHONUNBUFFERED": "1"}
    if starts_ray:
        variables |= dict.fromkeys(_TEMPORARY, str(folders.local))
        variables |= dict.fromkeys(_CACHES, str(folders.shared / "compiled"))
    log = folders.shared / f"{name}.log"
    with _child([sys.executable, "-m", "verl.trainer.main_ppo", *hydra], variables, log, starts_ray) as watch:
        for seconds in watch:
            last = both_ends(next(reversed(_lines_of(log, config)), "nothing"), 150)
            print(f"The {name} run is still going after {seconds:.0f} s. It last said: {last}", file=sys.stderr)
    if watch.status:
        end = "\n".join(_lines_of(log, config)[-_SHOWN_LINES:])
        raise LaunchFailed(f"The {name} run ended with status {watch.status}. Its log ends:\n{end}")


class _Watch:
    """Knows each descendant that it has seen, since Ray's and vLLM's leave the group and may outlive their parents."""

    def __init__(self, child: psutil.Popen) -> None:
        self._child, self._seen = child, {child}
        self.status: int | None = None

    def __iter__(self) -> Iterator[float]:
        """Until the child ends, gives the seconds so far, now and then."""
        start, notices = time.monotonic(), 1
        while self.status is None:
            self._look()
            with suppress(psutil.TimeoutExpired):
                self.status = self._child.wait(_SECONDS_BETWEEN_LOOKS)
            if (seconds := time.monotonic() - start) >= notices * _SECONDS_BETWEEN_NOTICES and self.status is None:
                notices += 1
                yield seconds

    def _look(self) -> None:
        with suppress(psutil.Error):
            self._seen.update(self._child.children(recursive=True))

    def end_all(self) -> None:
        with suppress(psutil.Error):
            self._child.suspend()  # so that it starts no more
        self._look()
        for process in self._seen:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([each for each in self._seen if _is_alive(each)], timeout=10)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


@contextmanager
def _child(command: list[str], variables: Mapping[str, str], log: Path, starts_ray: bool) -> Iterator[_Watch]:
    with open(log, "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        # In its own session, or Ctrl-C would ask it to save first.
        watch = _Watch(psutil.Popen(command, env=os.environ | variables, start_new_session=True, **streams))
    try:
        yield watch
    finally:
        watch.end_all()
        if watch.status is None and not starts_ray:
            time.sleep(_SECONDS_FOR_A_CLUSTER)


def _lines_of(log: Path, config: DictConfig) -> list[str]:
    plain = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", log.read_text(errors="replace"))
    tree: Any = OmegaConf.to_container(config, resolve=True)
    plain = hide_in_text(plain, dict(settings_of(tree)))  # verl prints its config
    return [printable(line.expandtabs()) for line in plain.splitlines() if line.strip()]
