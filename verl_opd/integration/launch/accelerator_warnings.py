"""verl warns that it finds no accelerator as it is imported, before anyone has read `hardware=cpu`."""

import logging
import sys
from pathlib import Path

_LOGGER = logging.getLogger("verl.plugin.platform.platform_manager")
_held: list[logging.LogRecord] = []


def _keep(record: logging.LogRecord) -> bool:
    if record.levelno == logging.WARNING:
        _held.append(record)
    return record.levelno != logging.WARNING


def hold() -> None:
    """Only in a launch, and in our own commands, which have their own errors for a missing GPU."""
    if "verl.trainer.main_ppo" in sys.orig_argv or Path(next(iter(sys.argv), "")).name == "verl-opd":
        _LOGGER.addFilter(_keep)


def release() -> None:
    _LOGGER.removeFilter(_keep)
    while _held:
        _LOGGER.handle(_held.pop(0))
