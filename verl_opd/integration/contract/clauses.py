"""Seams in groups, by the runs that need them. A missing seam refuses only those runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT, is_on_cpu
from verl_opd.integration.contract.kinds import Seam


@dataclass(frozen=True)
class Runs:
    name: str  # the setting, as a refusal names it
    include: Callable[[DictConfig], bool]


@dataclass(frozen=True)
class Clause:
    seams: Sequence[Seam]
    needed_by: Runs | None = None  # None for every launch with a preset
    since: str | None = None  # the first release that has them, if our oldest does not


def setting(config: DictConfig, key: str) -> Any:
    """The guards have not yet checked the config, and will name what is wrong with it."""
    return OmegaConf.select(config, key, throw_on_resolution_failure=False)


def _on_engine(name: str) -> Runs:
    def include(config: DictConfig) -> bool:
        teachers = setting(config, "distillation.nnodes") and setting(config, "distillation.teacher_models")
        engines = [f"distillation.teacher_models.{each}.inference" for each in teachers or () if isinstance(each, str)]
        engines += ["reward.reward_model.rollout"] if setting(config, "reward.reward_model.enable") else []
        return any(setting(config, f"{engine}.name") == name for engine in ("actor_rollout_ref.rollout", *engines))

    return Runs(f"an engine with name={name}", include)


def trainer_mode(config: DictConfig) -> Any:
    return setting(config, "trainer.v1.trainer_mode")


ON_CPU = Runs("hardware=cpu", is_on_cpu)
ON_MEGATRON = Runs("model_engine=megatron", lambda config: bool(setting(config, "actor_rollout_ref.actor.megatron")))
ON_VLLM, ON_SGLANG, ON_TRANSFORMERS = map(_on_engine, ("vllm", "sglang", TRANSFORMERS_ROLLOUT))
ASYNC = Runs("an async trainer.v1.trainer_mode", lambda config: str(trainer_mode(config)).endswith("_async"))
