"""A live run may delete or replace a checkpoint at any time, so its readers note which files they began with."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    files: dict[Path, tuple[int, int]]  # each one's size and time of change

    @classmethod
    def of(cls, folder: Path) -> "Snapshot":
        try:
            found = {path: path.stat() for path in folder.rglob("*") if not path.is_dir()}
        except OSError:
            found = {}
        return cls(folder, {path: (each.st_size, each.st_mtime_ns) for path, each in found.items()})

    def is_current(self) -> bool:
        return bool(self.files) and self == Snapshot.of(self.folder)
