"""The length at which each step's training rollouts stop."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.errors import UserError, first_line
from verl_opd.objectives.horizons import BUILT_INS
from verl_opd.user_functions import load_function

KEYS = "distillation.horizon"


@dataclass(frozen=True)
class HorizonSpec:
    start: int
    end: int
    steps: int | None  # of the line
    fn: str | None
    options: Mapping[str, Any]

    def on_the_line(self, step: int) -> int:
        assert self.steps
        return round(self.start + (self.end - self.start) * min(1, (step - 1) / (self.steps - 1)))

    def by_function(self, step: int, last: int, metrics: Mapping[str, float]) -> int:
        """That of `step`, from the horizon and the metrics of the step before it."""
        assert self.fn
        try:
            function = BUILT_INS.get(self.fn) or load_function(self.fn)
            tokens = function(step, last, metrics, **self.options)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{KEYS}.fn={self.fn} fails for step {step} ({type(error).__name__}: {first_line(error)}). It is "
                f"called as f(step, horizon, metrics, **options). Correct it or {KEYS}.options."
            ) from None
        if isinstance(tokens, bool) or not isinstance(tokens, Integral) or tokens < 1:
            raise UserError(f"{KEYS}.fn={self.fn} gives {tokens!r:.60} for step {step}. Return an integer above 0.")
        return min(int(tokens), self.end)


def horizon_of(config: DictConfig) -> HorizonSpec | None:
    keys = config.distillation.horizon
    if keys.start is None:
        return None
    options: Any = OmegaConf.to_container(keys.options, resolve=True)
    return HorizonSpec(
        keys.start, keys.end or config.actor_rollout_ref.rollout.response_length, keys.steps, keys.fn, options
    )
