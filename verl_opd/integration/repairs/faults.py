"""How a repair looks for its fault. At level DEBUG, this module's logger says what each one saw."""

import io
import logging
from collections.abc import Callable
from contextlib import redirect_stdout


def found(fault: str, is_present: bool) -> bool:
    logging.getLogger(__name__).debug("%s: %s", fault, "repaired" if is_present else "not found")
    return is_present


def fails(probe: Callable[[], object]) -> bool:
    """Whether it raises or returns False. A probe that no longer fits verl thus leaves its repair on."""
    try:
        with redirect_stdout(io.StringIO()):
            return probe() is False
    except Exception:
        return True
