"""The user's functions as the trainer sees them: it calls those of the whole batch, and logs what all of them log."""

from collections.abc import Mapping

import torch
from torch import Tensor

from verl_opd.errors import UserError
from verl_opd.objectives.batch_scope import call_on_batch
from verl_opd.objectives.logged import LoggedMeans, LoggedSums
from verl_opd.objectives.slots import SLOTS, NamedFunction
from verl_opd.objectives.watched import WatchedFunction
from verl_opd.runs.states import FunctionStates
from verl_opd.training.host import Metrics, UpdateInfo

_SEEDS = 2**32  # torch's generator on the CPU reads no more


class Functions:
    def __init__(self, states: FunctionStates, seed: int) -> None:
        self._states, self._seed = states, seed
        self._next_states: dict[str, bytes] = {}
        self.logged = LoggedSums()  # of the step that is under way

    def on_whole_batch(self, function: NamedFunction, tensors: Mapping[str, Tensor], update: UpdateInfo) -> Tensor:
        """[B, R], from its fields and `mask`."""
        watched, logged = WatchedFunction(str(function), function.load()), LoggedMeans()
        fields = {**tensors, **update.schedule, "log": logged.logger(tensors["mask"])}
        with torch.random.fork_rng(devices=[]):  # so that a resumed run draws the same
            seed = hash((self._seed, update.step, SLOTS.index(function.slot)))
            torch.default_generator.manual_seed(seed % _SEEDS)
            result, state = call_on_batch(watched, function.fields, fields, self._states.of(function))
        if fault := watched.fault():
            raise UserError(fault)
        self._next_states[self._states.key_of(function)] = state or b""
        self.logged.add(logged.summed())
        return result

    def step_is_learnt(self, metrics: Metrics) -> None:
        """Only now does the state change: a step that fails is saved as the one before it, and done again."""
        self._states.saved |= self._next_states
        metrics.update(self.logged.metrics())
        self._next_states, self.logged = {}, LoggedSums()
