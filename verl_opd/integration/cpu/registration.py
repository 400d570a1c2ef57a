"""Makes the CPU backend known to verl. Each function gets the module of verl that has just been imported."""

import functools
import importlib
from types import ModuleType
from typing import Any

from verl_opd.config.lookups import CPU_ROLLOUT


def register_platform(platforms: ModuleType) -> None:
    importlib.import_module("verl_opd.integration.cpu.platform")


def register_engine(engines: ModuleType) -> None:
    importlib.import_module("verl_opd.integration.cpu.engine")


def register_weight_transport(checkpoint_engines: ModuleType) -> None:
    importlib.import_module("verl_opd.integration.cpu.weight_transport")


def register_rollout(rollouts: ModuleType) -> None:
    module = "verl_opd.integration.cpu.rollout"
    rollouts.replica.RolloutReplicaRegistry.register(CPU_ROLLOUT, lambda: importlib.import_module(module).Replica)
    # The worker-side half of a backend has no public registry.
    rollouts.base._ROLLOUT_REGISTRY[CPU_ROLLOUT, "async"] = f"{module}.WeightSender"


def use_gloo(distributed: ModuleType) -> None:
    """verl would ask for the backend `cpu:gloo,cpu:gloo`, which torch refuses, and a platform cannot change that."""
    initialize = distributed.initialize_global_process_group_ray

    @functools.wraps(initialize)
    def initialize_with_gloo(timeout_second: int | None = None, backend: str | None = None) -> None:
        initialize(timeout_second, backend or "gloo")

    distributed.initialize_global_process_group_ray = initialize_with_gloo  # type: ignore[attr-defined]


def allow_transformers_teachers(configs: ModuleType) -> None:
    """verl refuses top-k teachers on any engine but the two that it names."""
    validate = configs.DistillationTeacherModelConfig._validate_topk_logprobs

    @functools.wraps(validate)
    def validate_unless_transformers(teacher: Any, use_topk: bool, topk: int | None) -> None:
        if teacher.inference.name != CPU_ROLLOUT:
            validate(teacher, use_topk, topk)

    configs.DistillationTeacherModelConfig._validate_topk_logprobs = validate_unless_transformers
