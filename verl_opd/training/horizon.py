"""The horizon in training: each prompt's limit, and what a function makes of each step."""

from verl_opd.config.horizon import HorizonSpec
from verl_opd.config.loop import LoopSpec
from verl_opd.objectives.horizons import REPEATED
from verl_opd.runs.states import ChosenHorizon
from verl_opd.training.host import Loop, Metrics
from verl_opd.training.prompts import steps_of_the_latest


class Horizon:
    def __init__(self, spec: HorizonSpec, chosen: ChosenHorizon, loop_spec: LoopSpec, loop: Loop) -> None:
        self._spec, self._chosen, self._loop_spec, self._loop = spec, chosen, loop_spec, loop

    def _at(self, step: int) -> int:
        """A function cannot see ahead, so prompts that are sent early get its latest choice."""
        spec = self._spec
        return min(self._chosen.tokens or spec.start, spec.end) if spec.fn else spec.on_the_line(step)

    def limits(self, count: int) -> list[int]:
        """Of the prompts that are being sent."""
        return [self._at(step) for step in steps_of_the_latest(count, self._loop_spec, self._loop)]

    @property
    def tokens(self) -> int:
        return self._at(self._loop.step)

    def choose_next(self, metrics: Metrics) -> None:
        """Before the step is saved, so that its checkpoint holds the choice."""
        if self._spec.fn and REPEATED in metrics:  # a step of given answers alone says nothing of rollouts
            self._chosen.tokens = self._spec.by_function(self._loop.step + 1, self.tokens, dict(metrics))
