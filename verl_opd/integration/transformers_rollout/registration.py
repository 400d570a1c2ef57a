"""Makes the backend known to verl. Each function gets the module of verl that has just been imported.

`get_rollout_class` has no public registry, and the check of a teacher's engine knows only vLLM and SGLang.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

from verl_opd.config.lookups import TRANSFORMERS_ROLLOUT

_REPLICA = f"{__package__}.replica"


def register_rollout(rollouts: ModuleType) -> None:
    rollouts.replica.RolloutReplicaRegistry.register(
        TRANSFORMERS_ROLLOUT, lambda: importlib.import_module(_REPLICA).Replica
    )


def offer_weight_sender(workers: ModuleType) -> None:
    """The worker-side half of a backend has no public registry, so each module that asks for one is answered."""
    get = workers.get_rollout_class

    @functools.wraps(get)
    def get_with_ours(rollout_name: str, *arguments: Any, **options: Any) -> Any:
        if rollout_name == TRANSFORMERS_ROLLOUT:
            return importlib.import_module(_REPLICA).WeightSender
        return get(rollout_name, *arguments, **options)

    workers.get_rollout_class = get_with_ours  # type: ignore[attr-defined]


def register_weight_transport(checkpoint_engines: ModuleType) -> None:
    importlib.import_module(f"{__package__}.weight_transport")


def allow_transformers_teachers(configs: ModuleType) -> None:
    """verl refuses top-k teachers on any engine but the two that it names."""
    prepare = configs.DistillationTeacherModelConfig.validate_and_prepare_for_distillation

    @functools.wraps(prepare)
    def prepare_on_any_engine(teacher: Any, use_topk: bool, *arguments: Any, **options: Any) -> Any:
        return prepare(teacher, use_topk and teacher.inference.name != TRANSFORMERS_ROLLOUT, *arguments, **options)

    configs.DistillationTeacherModelConfig.validate_and_prepare_for_distillation = prepare_on_any_engine
