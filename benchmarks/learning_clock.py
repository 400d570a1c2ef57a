"""Counts the CPU seconds of all processes that `learning.py` has started, between the marks that a trainer sets."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT, FILE = "LEARNING_ROOT_PID", "LEARNING_CLOCK_FILE"


def mark(event: str, step: int = 0) -> None:
    seconds = 0.0
    for process in psutil.Process(int(os.environ[ROOT])).children(recursive=True):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    with open(os.environ[FILE], "a") as file:
        file.write(json.dumps([event, step, seconds]) + "\n")


@contextmanager
def paused(step: int) -> Iterator[None]:
    mark("stop", step)
    yield
    mark("start", step)


def seconds_by_step(file: Path) -> dict[int, float]:
    """The seconds for which the clock has run, at each stop."""
    total, started, by_step = 0.0, 0.0, {}
    for event, step, seconds in map(json.loads, file.read_text().splitlines()):
        if event == "start":
            started = seconds
        else:
            by_step[step] = total = total + seconds - started
    return by_step
