"""Files of one JSON record a line, which only grow, and which a kill may leave with half a line."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed run left half a line
                file.write(b"\n")
        file.write(json.dumps(record).encode() + b"\n")


def read_lines(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line from `offset` on, with the offset at which it starts. A missing file has none."""
    if not path.exists():
        return
    with open(path, "rb", buffering=1 << 17) as file:  # a step's line has tens of kilobytes
        file.seek(offset)
        for line in file:
            yield offset, line
            offset += len(line)


class Follower:
    """Reads the lines that are added to a file from now on, and never those that it already has."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def new_lines(self) -> Iterator[bytes]:
        for offset, line in read_lines(self._path, self._offset):
            if not line.endswith(b"\n"):  # still being written
                return
            self._offset = offset + len(line)
            yield line
