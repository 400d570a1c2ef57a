"""When the rollout engines sleep, wake and get new weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig
from verl.utils.debug import marked_timer

_VerlTrainer: Any = object


class RolloutEngines(_VerlTrainer):
    """A mixin over verl's trainers, which send the weights after every step, whether anyone will sample or not."""

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._is_separate = self.trainer_mode == "separate_async"
        self._rollouts_awake = True  # those that share the trainer's devices
        self._unsent_version: int | None = None

    def rollouts_can_rest(self) -> bool:
        """If so, the engines get the latest weights only when `wake_rollouts` is called."""
        return False

    def wake_rollouts(self) -> None:
        version, self._unsent_version = self._unsent_version, None
        if version is None:
            return
        with marked_timer("update_weights", getattr(self, "timing_raw", {})):
            if self._is_separate:
                self.standalone_checkpoint_manager.update_weights(version)
            else:
                self._wake_shared(version)

    def _wake_shared(self, version: int) -> None:
        self.checkpoint_manager.update_weights(version)
        self.checkpoint_manager.resume_generation_replicas()
        self._rollouts_awake = True

    def on_step_end(self) -> None:
        if self.rollouts_can_rest():
            self._unsent_version = self.global_steps
            if self._is_separate and self.prev_step_profile:
                self._stop_rollout_profiling()
        else:
            super().on_step_end()
            self._rollouts_awake, self._unsent_version = True, None

    def on_sample_end(self) -> None:
        if self._rollouts_awake or self._is_separate:
            super().on_sample_end()
        elif self.curr_step_profile:
            self._stop_rollout_profiling()
        self._rollouts_awake = False

    def free_rollout_memory(self) -> None:
        """Has the rollout servers free the memory that they share with the trainer."""
        if self._is_separate:
            if self.current_mode.value == "rollout":
                self.switch_to_trainer()
        elif self._rollouts_awake:
            self.checkpoint_manager.abort_replicas()
            self.checkpoint_manager.sleep_replicas()
            self._rollouts_awake = False

    @contextmanager
    def devices_for_training(self) -> Iterator[None]:
        self.free_rollout_memory()
        yield
        if self._is_separate:
            return
        if self.rollouts_can_rest():
            self._unsent_version = self.global_steps
        else:
            self._wake_shared(self.global_steps)
