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


def _updates(epochs: int, prompts_in_each: int) -> tuple[str, ...]:
    return f"{ACTOR}.ppo_epochs={epochs}", f"{ACTOR}.ppo_mini_batch_size={prompts_in_each}"


_ONCE, _REVERSE = f"{ACTOR}.ppo_epochs=1", "distillation.distillation_loss.loss_mode=reverse_kl"
_HORIZON = "distillation.horizon.start=32", "distillation.horizon.steps=15"
# As TRL runs on a CPU.
_FUSED = f"+{ACTOR}.optim.override_optimizer_config.fused=true"
_PADDED = "actor_rollout_ref.model.use_remove_padding=false", f"{ACTOR}.ppo_max_token_len_per_gpu=4096"

_DEFAULTS_RATE = (Trial(3e-3),)
_CHAINS = {
    PEER: Arm(30, _grid((1.5e-3, 3e-3, 6e-3, 1.2e-2), (0.1, 0.25, 0.5, 1.0))),
    "default": Arm(17, _grid((1.5e-3, 3e-3, 6e-3))),
    "reverse_kl, 1 update": Arm(17, _grid((3e-3, 6e-3)), (_REVERSE, _ONCE)),
    "4 mini-batches": Arm(17, _DEFAULTS_RATE, _updates(1, 4)),
    "2 epochs of 2 mini-batches": Arm(17, _DEFAULTS_RATE, _updates(2, 8)),
    "4 epochs of 2, padded": Arm(17, _DEFAULTS_RATE, (*_updates(4, 8), _FUSED, *_PADDED)),
    "a horizon": Arm(17, _DEFAULTS_RATE, _HORIZON),
}
_REAL_RATES = _grid((1e-5, 3e-5, 1e-4))
_COUNTING = {
    PEER: Arm(6, (Trial(3e-5, 0.5), Trial(1e-4, 0.5), Trial(3e-5, 1.0))),
    "default": Arm(6, _REAL_RATES, (_FUSED,)),
    "1 update": Arm(6, _REAL_RATES, (_FUSED, _ONCE)),
    "reverse_kl, 1 update": Arm(6, _REAL_RATES, (_FUSED, _REVERSE, _ONCE)),
}
TASKS = {"chains": Task(learning_chains, _CHAINS, 3), "counting": Task(learning_counting, _COUNTING, 1)}
