"""What the trainer reads of verl's own keys for its loop."""

import math
from dataclasses import dataclass

from omegaconf import DictConfig

from verl_opd.config.lookups import TRAINER_PREFIX


@dataclass(frozen=True)
class LoopSpec:
    mode: str
    batch_size: int  # the prompts of a step
    batches_per_step: int  # `separate_async` takes a step's rollouts in several parts
    prompts_ahead: int  # that the async modes keep in flight between steps
    profiled_steps: frozenset[int]
    val_only: bool
    quiet: bool
    resumes_by_itself: bool  # the same command goes on from the latest checkpoint
    learning_rate: float

    @property
    def is_async(self) -> bool:
        return self.mode != "sync"

    @property
    def has_separate_engines(self) -> bool:
        return self.mode == "separate_async"


def loop_of(config: DictConfig) -> LoopSpec:
    trainer, batch_size = config.trainer, config.data.train_batch_size
    mode = trainer.v1.trainer_mode.removeprefix(TRAINER_PREFIX)
    of_mode = trainer.v1.get(mode) or {}
    warms_up = mode != "sync" and not config.skip.rollout_tq.enable
    return LoopSpec(
        mode=mode,
        batch_size=batch_size,
        batches_per_step=of_mode.get("parameter_sync_step", 1),
        prompts_ahead=max(0, math.floor(of_mode["num_warmup_batches"] * batch_size)) if warms_up else 0,
        profiled_steps=frozenset(config.global_profiler.steps or ()),
        val_only=trainer.val_only,
        quiet=trainer.quiet,
        resumes_by_itself=trainer.resume_mode == "auto",
        learning_rate=config.actor_rollout_ref.actor.optim.lr,
    )
