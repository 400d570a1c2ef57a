"""Shows that every node sees the run folder that the launch sees."""

import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from verl_opd.errors import UserError


@contextmanager
def marked(run_folder: str) -> Iterator[str]:
    """Gives a new file's name. A node that cannot see it has another folder at that path."""
    marker = Path(run_folder) / f".launch-{uuid.uuid4().hex}"
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        yield marker.name
    finally:
        marker.unlink(missing_ok=True)


def require_marker(marker: Path | None) -> None:
    if marker and not marker.exists():
        raise UserError(
            f"The node {socket.gethostname()} does not see the launch's trainer.default_local_dir={marker.parent}, so "
            "checkpoints would be scattered. Set it to a folder on a file system that all nodes share."
        )
