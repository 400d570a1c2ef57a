"""With `hybrid_engine=false`, `separate_async` passes its logger an argument that raises at level INFO. Patch 0013."""

import logging


def silence_faulty_log_call() -> None:
    logging.getLogger("verl.trainer.ppo.v1.trainer_separate_async").setLevel(logging.WARNING)
