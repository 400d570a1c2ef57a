"""verl's config dataclasses with our keys added. The presets point each `_target_` here."""

from dataclasses import make_dataclass
from typing import Any

from verl.trainer.config import AlgoConfig
from verl.trainer.distillation.losses import DistillationLossSettings
from verl.workers.config import distillation as stock

from verl_opd.config.schema import keys
from verl_opd.config.schema.kinds import Group
from verl_opd.config.teachers import configured_teachers, placement_of


def _with_our_keys(verls: Any, ours: type[Group]) -> Any:
    """The guards have checked their values."""
    added = [(name, Any, None) for name in ours.model_fields if name not in verls.__dataclass_fields__]
    return make_dataclass(verls.__name__, added, bases=(verls,))


class AlgorithmConfig(_with_our_keys(AlgoConfig, keys.Algorithm)):  # type: ignore[misc]
    pass


class DistillationLossConfig(_with_our_keys(stock.DistillationLossConfig, keys.Loss)):  # type: ignore[misc]
    def __post_init__(self) -> None:
        # The guards have checked the mode. Teachers always give their top k, which the diagnostics read.
        object.__setattr__(self, "loss_settings", DistillationLossSettings(names=[self.loss_mode], use_topk=True))


class TeacherConfig(_with_our_keys(stock.DistillationTeacherModelConfig, keys.TeacherKeys)):  # type: ignore[misc]
    pass


class DistillationConfig(_with_our_keys(stock.DistillationConfig, keys.Distillation)):  # type: ignore[misc]
    """verl's code sees only the teachers in its pool, by name."""

    def __post_init__(self) -> None:
        if not self.enabled:
            return
        teachers, devices = configured_teachers(self), self.nnodes * self.n_gpus_per_node
        pool = {name: teacher for name, teacher in teachers.items() if placement_of(teacher, self.nnodes).in_pool}
        for name, teacher in pool.items():
            teacher.key = name
            if len(pool) == 1:
                teacher.num_replicas = devices // teacher.per_replica_world_size
            teacher.validate_and_prepare_for_distillation(use_topk=True, topk=self.distillation_loss.topk)
        if pool and (taken := sum(teacher.world_size for teacher in pool.values())) != devices:
            raise ValueError(f"The teachers' replicas take {taken} devices, and their pool has {devices}")
        self.teacher_models = pool
