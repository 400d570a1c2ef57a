"""When the rollout engines sleep, wake and get new weights. verl sends them after every step, needed or not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from verl_opd.config.loop import LoopSpec
from verl_opd.training.host import Engines, Loop
from verl_opd.training.off_policy import GivenPrompts


class RolloutEngines:
    def __init__(self, loop_spec: LoopSpec, loop: Loop, engines: Engines, given: GivenPrompts | None) -> None:
        self._loop_spec, self._loop, self._engines, self._given = loop_spec, loop, engines, given
        self._are_separate = loop_spec.has_separate_engines
        self._are_awake = True  # those that share the trainer's devices
        self._unsent_version: int | None = None

    def _can_rest(self) -> bool:
        """If so, they get the latest weights only when a prompt needs them. verl's profiler needs them awake."""
        is_profiled = not self._loop_spec.profiled_steps.isdisjoint({self._loop.step, self._loop.step + 1})
        return bool(self._given and not is_profiled and self._given.need_no_rollout())

    def wake_if_resting(self) -> None:
        if self._unsent_version is not None:
            with self._loop.timed("update_weights"):
                self._wake(self._unsent_version)

    def _wake(self, version: int) -> None:
        self._engines.wake(version)
        self._are_awake, self._unsent_version = True, None

    def after_sampling(self, proceed: Callable[[], None]) -> None:
        if self._are_awake or self._are_separate:
            proceed()
        self._are_awake = False

    def after_step(self, send_weights: Callable[[], None]) -> None:
        if self._can_rest():
            self._unsent_version = self._loop.step
        else:
            send_weights()
            self._are_awake, self._unsent_version = True, None

    def free_memory(self) -> None:
        if self._are_awake or self._are_separate:
            self._engines.rest()
            self._are_awake = False

    @contextmanager
    def devices_for_training(self) -> Iterator[None]:
        self.free_memory()
        yield
        if self._are_separate:
            return
        if self._can_rest():
            self._unsent_version = self._loop.step
        else:
            self._wake(self._loop.step)
