"""Carries the warnings that our code logs in a worker to the trainer. `trainer.quiet` hides all that workers print."""

import hashlib
import logging
from pathlib import Path

from ray.experimental import internal_kv

_NAMESPACE = "verl_opd_warnings"
Marker = Path | str | None  # its path, or its name


def _prefix(launch_marker: Marker) -> str:
    """A cluster may outlive many launches."""
    return f"{Path(launch_marker or '').name}/"


class _Forwarder(logging.Handler):
    """Of the warnings with one format string, only the launch's first is kept, whichever process logs it."""

    def __init__(self, launch_marker: Marker) -> None:
        super().__init__(logging.WARNING)
        self._prefix = _prefix(launch_marker)

    def emit(self, record: logging.LogRecord) -> None:
        key = f"{self._prefix}{hashlib.sha256(str(record.msg).encode()).hexdigest()}"
        text = record.getMessage().encode(errors="backslashreplace")
        internal_kv._internal_kv_put(key, text, overwrite=False, namespace=_NAMESPACE)


def forward_warnings(launch_marker: Marker) -> None:
    logger = logging.getLogger("verl_opd")
    if internal_kv._internal_kv_initialized() and not any(isinstance(each, _Forwarder) for each in logger.handlers):
        logger.setLevel(min(logger.getEffectiveLevel(), logging.WARNING))
        logger.addHandler(_Forwarder(launch_marker))


class WorkerWarnings:
    def __init__(self, launch_marker: Marker) -> None:
        self._prefix = _prefix(launch_marker)
        self._taken: set[bytes] = set()

    def take(self) -> list[str]:
        """Those that are new."""
        keys = set(internal_kv._internal_kv_list(self._prefix, namespace=_NAMESPACE)) - self._taken
        self._taken |= keys
        return [internal_kv._internal_kv_get(key, namespace=_NAMESPACE).decode() for key in sorted(keys)]
