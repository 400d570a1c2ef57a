"""Makes the backend known to verl. Each function gets the module of verl that has just been imported."""

import functools
import importlib
from types import ModuleType
from typing import Any

from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT


def register_rollout(rollouts: ModuleType) -> None:
    module = f"{__package__}.replica"
    rollouts.replica.RolloutReplicaRegistry.register(
        TRANSFORMERS_ROLLOUT, lambda: importlib.import_module(module).Replica
    )
    # The worker-side half of a backend has no public registry.
    rollouts.base._ROLLOUT_REGISTRY[TRANSFORMERS_ROLLOUT, "async"] = f"{module}.WeightSender"


def register_weight_transport(checkpoint_engines: ModuleType) -> None:
    importlib.import_module(f"{__package__}.weight_transport")


def allow_transformers_teachers(configs: ModuleType) -> None:
    """verl refuses top-k teachers on any engine but the two that it names."""
    validate = configs.DistillationTeacherModelConfig._validate_topk_logprobs

    @functools.wraps(validate)
    def validate_unless_transformers(teacher: Any, use_topk: bool, topk: int | None) -> None:
        if teacher.inference.name != TRANSFORMERS_ROLLOUT:
            validate(teacher, use_topk, topk)

    configs.DistillationTeacherModelConfig._validate_topk_logprobs = validate_unless_transformers
