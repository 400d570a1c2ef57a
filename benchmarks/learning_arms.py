"""What `learning.py` compares on each task, and the trials that each arm gets."""

from dataclasses import dataclass
from itertools import product
from types import ModuleType
from typing import NamedTuple

import learning_chains
import learning_counting

ACTOR, PEER = "actor_rollout_ref.actor", "TRL"


class Trial(NamedTuple):
    rate: float
    beta: float | None = None  # TRL's

    def __str__(self) -> str:
        return f"rate {self.rate:g}" + ("" if self.beta is None else f" beta {self.beta:g}")


@dataclass(frozen=True)
class Arm:
    steps: int
    trials: tuple[Trial, ...]
    overrides: tuple[str, ...] = ()


class Task(NamedTuple):
    module: ModuleType
    arms: dict[str, Arm]
    steps_between_scores: int


def _grid(rates: tuple[float, ...], betas: tuple[float | None, ...] = (None,)) -> tuple[Trial, ...]:
    return tuple(Trial(*each) for each in product(rates, betas))


def _ours(loss_mode: str, epochs: int) -> tuple[str, ...]:
    return f"distillation.distillation_loss.loss_mode={loss_mode}", f"{ACTOR}.ppo_epochs={epochs}"


_TINY_RATES, _REAL_RATES = _grid((1.5e-3, 3e-3, 6e-3)), _grid((1e-5, 3e-5, 1e-4))
_CHAINS = {
    PEER: Arm(30, _grid((1.5e-3, 3e-3, 6e-3, 1.2e-2), (0.1, 0.25, 0.5, 1.0))),
}
_COUNTING = {
    PEER: Arm(6, _grid((3e-5, 1e-4), (0.5,))),
    "mixed_kl, 4 epochs": Arm(6, _REAL_RATES, _ours("mixed_kl", 4)),
    "mixed_kl, 1 update": Arm(6, _REAL_RATES, _ours("mixed_kl", 1)),
    "reverse_kl, 1 update": Arm(6, _REAL_RATES, _ours("reverse_kl", 1)),
}
TASKS = {"chains": Task(learning_chains, _CHAINS, 3), "counting": Task(learning_counting, _COUNTING, 1)}
