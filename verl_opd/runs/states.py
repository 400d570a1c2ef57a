"""What outlives a step, and how a checkpoint holds it: one small file for each such thing."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import msgspec

from verl_opd.objectives.slots import NamedFunction
from verl_opd.runs.versioned import blamed_for_damage, read_versioned, write_versioned


class Stateful(Protocol):
    if_deleted: ClassVar[str]  # what it costs to go on without its file

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class Progress:
    """The cumulative counts."""

    if_deleted: ClassVar[str] = "the counts of tokens and gradient steps then start from 0"

    gradient_steps: int = 0
    tokens: int = 0
    skipped_updates: int = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(msgspec.convert(state, Progress)))


@dataclass
class KLScale:
    """How far an adaptive controller has moved the KL penalty: a factor, so that a resume can set `kl_coef` anew."""

    if_deleted: ClassVar[str] = "the adaptive KL penalty then starts from algorithm.kl_ctrl.kl_coef"

    factor: float = 1.0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.factor = msgspec.convert(state["factor"], float)


@dataclass
class ChosenHorizon:
    """What `distillation.horizon.fn` has chosen for the next step."""

    if_deleted: ClassVar[str] = "a horizon's function then goes on from distillation.horizon.start"

    tokens: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tokens = msgspec.convert(state, ChosenHorizon).tokens


@dataclass
class FunctionStates:
    """The field `state` of each function of the whole batch."""

    if_deleted: ClassVar[str] = "the field state of your functions then starts empty"

    saved: dict[str, bytes] = field(default_factory=dict)

    @staticmethod
    def key_of(function: NamedFunction) -> str:
        """Its file may move or change, but another function starts anew."""
        return f"{function.slot.key}={function.name.rpartition(':')[2]}"

    def of(self, function: NamedFunction) -> bytes | None:
        return self.saved.get(self.key_of(function))

    def state_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = msgspec.convert(state, FunctionStates).saved


@dataclass
class RunState:
    """All that the trainer keeps from step to step. A new member is saved, checked and loaded like the others."""

    progress: Progress = field(default_factory=Progress)
    kl_scale: KLScale = field(default_factory=KLScale)
    horizon: ChosenHorizon = field(default_factory=ChosenHorizon)
    functions: FunctionStates = field(default_factory=FunctionStates)

    def save(self, checkpoint: Path) -> None:
        for path, member in self._files(checkpoint).items():
            write_versioned(path, member.state_dict())

    def load(self, checkpoint: Path) -> None:
        """A checkpoint of stock verl has no such files, and each member then stays as it began."""
        for path, member in self._files(checkpoint).items():
            if (stored := read_versioned(path, dict, member.if_deleted)) is not None:
                with blamed_for_damage(path, member.if_deleted):
                    member.load_state_dict(stored)

    def _files(self, checkpoint: Path) -> dict[Path, Stateful]:
        return {checkpoint / f"opd_{name}.json": member for name, member in vars(self).items()}
