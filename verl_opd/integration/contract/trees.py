"""The trees of verl that `make test-trees` runs. A checkout may call itself anything, so they are told by content."""

import hashlib
from pathlib import Path

# By `digest_of`. Add one only once `make test-trees` has passed on it, and add it to the Makefile.
TESTED = {
    "fd52059d5fc7f179": "0.9.0",
    "2cdd839103591c8f": "0.9.1",
    "45bf45007ea5b46f": "1dda039b9c6311889a9c9a26040677e1254814f9",  # main of 2026-08-22
}


def digest_of(root: Path) -> str:
    """Of the code and the configs, which are the same in a checkout and in its wheel."""
    digest = hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *(root / "trainer" / "config").rglob("*.yaml")]):
        if path.is_file():
            digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def version_of(root: Path) -> str:
    """What it calls itself. This only words a message, and chooses the release to suggest."""
    file = root / "version" / "version"
    return file.read_text(errors="replace").strip() if file.is_file() else "of no version"
