"""What `learning.py` compares on each task, and the trials that each arm gets."""

from dataclasses import dataclass
from itertools import product
from types import ModuleType
from typing import NamedTuple

import learning_chains
import learning_counting

ACTOR, PEER = "actor_rollout_ref.actor", "TRL"
_LOSS = "distillation.distillation_loss"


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


def _ours(loss_mode: str, epochs: int, *more: str) -> tuple[str, ...]:
    return f"{_LOSS}.loss_mode={loss_mode}", f"{ACTOR}.ppo_epochs={epochs}", *more


_MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
_HORIZON = "distillation.horizon.start=32", "distillation.horizon.steps=15"
_FUSED = f"+{ACTOR}.optim.override_optimizer_config.fused=true"  # as TRL's optimizer is
# For tiny models with 90 words, on a CPU.
_LEAN = _FUSED, "actor_rollout_ref.model.use_remove_padding=false", f"{ACTOR}.ppo_max_token_len_per_gpu=4096"
_LEAN += (f"{_LOSS}.topk=16",)

_ONE_RATE, _TINY_RATES, _REAL_RATES = _grid((3e-3,)), _grid((1.5e-3, 3e-3, 6e-3)), _grid((1e-5, 3e-5, 1e-4))
_CHAINS = {
    PEER: Arm(30, _grid((1.5e-3, 3e-3, 6e-3, 1.2e-2), (0.1, 0.25, 0.5, 1.0))),
    "reverse_kl, 1 update": Arm(17, _grid((3e-3, 6e-3)), _ours("reverse_kl", 1)),
    "reverse_kl, 4 epochs": Arm(17, _grid((1.5e-3, 3e-3)), _ours("reverse_kl", 4)),
    "mixed_kl, 4 epochs": Arm(17, _TINY_RATES, _ours("mixed_kl", 4)),
    "mixed_kl, 4 epochs, a horizon": Arm(17, _ONE_RATE, _ours("mixed_kl", 4, *_HORIZON)),
    "mixed_kl, 4 mini-batches": Arm(17, _ONE_RATE, _ours("mixed_kl", 1, f"{_MINI_BATCH}=4")),
    "mixed_kl, 2 epochs of 2": Arm(17, _ONE_RATE, _ours("mixed_kl", 2, f"{_MINI_BATCH}=8")),
    "mixed_kl, 4 epochs of 2, lean": Arm(17, _ONE_RATE, _ours("mixed_kl", 4, f"{_MINI_BATCH}=8", *_LEAN)),
}
_COUNTING = {
    PEER: Arm(6, (Trial(3e-5, 0.5), Trial(1e-4, 0.5), Trial(3e-5, 1.0))),
    "reverse_kl, 1 update": Arm(6, _REAL_RATES, _ours("reverse_kl", 1, _FUSED)),
    "reverse_kl, 4 epochs": Arm(6, _grid((1e-5, 3e-5)), _ours("reverse_kl", 4, _FUSED)),
    "mixed_kl, 4 epochs": Arm(6, _REAL_RATES, _ours("mixed_kl", 4, _FUSED)),
}
TASKS = {"chains": Task(learning_chains, _CHAINS, 3), "counting": Task(learning_counting, _COUNTING, 1)}
