"""Replaces a file in one step, so that no reader and no crash ever finds half of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_when_whole(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write to. It becomes `path` if the block succeeds, and is removed otherwise."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
