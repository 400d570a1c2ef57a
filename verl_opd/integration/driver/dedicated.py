"""Starts the dedicated teachers' ranks in verl's teacher pool, and shares each batch out among them."""

from dataclasses import replace

import ray
from transfer_queue import KVBatchMeta
from verl.single_controller.ray.base import RayClassWithInitArgs, RayWorkerGroup
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_base import PPOTrainer

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.teacher_batch import fields_read_by
from verl_opd.integration.worker.dedicated import DedicatedWorker
from verl_opd.integration.worker.parcels import Shipment


class DedicatedTeachers:
    def __init__(self, trainer: PPOTrainer, spec: RunSpec) -> None:
        self._spec, config = spec, trainer.config
        self._workers = RayWorkerGroup(
            resource_pool=trainer.resource_pool_manager.get_resource_pool(Role.TeacherModel),
            ray_cls_with_init=RayClassWithInitArgs(ray.remote(DedicatedWorker), spec, config.actor_rollout_ref),
            device_name=config.trainer.device,
        )
        self._data_parallel_ranks: list[int] = self._workers.init_model()

    def score(self, batch: KVBatchMeta, is_trained_on: bool) -> dict[int, Shipment]:
        ranks = self._data_parallel_ranks
        by_length = sorted(range(len(batch)), key=lambda row: batch.tags[row]["seq_len"], reverse=True)
        shares = [[batch.keys[row] for row in by_length[rank :: max(ranks) + 1]] for rank in ranks]
        read = replace(batch, fields=fields_read_by(self._spec, self._spec.dedicated_teachers), extra_info={})
        parts = [read.select_keys(keys or batch.keys[:1]) for keys in shares]
        outputs = self._workers.score(parts, shares, [is_trained_on] * len(ranks))
        return {teacher: Shipment.joined(each[teacher] for each in outputs) for teacher in outputs[0]}
