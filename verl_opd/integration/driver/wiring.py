"""The events for which verl's trainer has no method to override: they happen in its buffer and its logger."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils.tracking import Tracking

from verl_opd.integration.driver.rewards import BatchRewards
from verl_opd.integration.replacing import replaced
from verl_opd.training.host import Metrics
from verl_opd.training.run import TrainingRun

_POLL_SECONDS = 0.25  # verl's 2 s would dominate a short step


def watch_buffer(buffer: ReplayBuffer, run: TrainingRun[KVBatchMeta], rewards: BatchRewards) -> None:
    buffer.poll_interval = _POLL_SECONDS
    sample, wait = buffer.sample, getattr(buffer, "_wait_for_next_poll", None)  # a user's own sampler may have none

    def watched_wait(*arguments: Any, **options: Any) -> object:
        run.waiting()
        return wait and wait(*arguments, **options)

    def watched_sample(*arguments: Any, **options: Any) -> tuple[KVBatchMeta, Metrics]:
        metrics: Metrics = {}

        def take() -> KVBatchMeta:
            rewards.batch, of_sampling = sample(*arguments, **options)
            metrics.update(of_sampling)
            return rewards.batch

        return run.sample(take), metrics

    buffer.sample, buffer._wait_for_next_poll = watched_sample, watched_wait


def watch_logger(logger: Tracking, run: TrainingRun[KVBatchMeta]) -> None:
    log = logger.log

    def log_with_ours(data: Metrics, *arguments: Any, **options: Any) -> None:
        if "training/global_step" in data:
            run.logging(data)
        log(data, *arguments, **options)

    logger.log = log_with_ours


def without_warm_up(config: DictConfig) -> AbstractContextManager[None]:
    """The run sends the async modes' first prompts itself, since only it knows of those that it has restored."""
    modes = config.trainer.v1
    return (
        nullcontext() if modes.trainer_mode == "sync" else replaced(modes[modes.trainer_mode], "num_warmup_batches", 0)
    )
