"""Where the files that ship with the package are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the configs inside the package; a checkout keeps them beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
