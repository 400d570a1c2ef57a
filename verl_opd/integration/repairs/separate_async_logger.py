"""With `hybrid_engine=false`, `separate_async` passes `flush` to its logger, which raises. Patch 0013."""

import functools
import logging
from typing import Any

from verl_opd.integration.repairs.faults import found


@functools.cache
def silence_faulty_log_call() -> None:
    logger = logging.getLogger("verl.trainer.ppo.v1.trainer_separate_async")
    info = logger.info

    def info_unless_faulty(*arguments: Any, stacklevel: int = 1, **options: Any) -> None:
        if not found("flush in a log call", "flush" in options):
            info(*arguments, stacklevel=stacklevel + 1, **options)

    logger.info = info_unless_faulty  # type: ignore[method-assign]
