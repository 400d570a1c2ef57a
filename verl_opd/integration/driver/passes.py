"""verl's work on one batch, steered as the run decides."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.core_algos import AdaptiveKLController
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import trainer_base

from verl_opd.config.spec import RunSpec
from verl_opd.integration.driver import ranks, reward_advantages, row_fields, whole_batch
from verl_opd.integration.driver.stored_rows import fetch
from verl_opd.integration.replacing import replaced
from verl_opd.integration.worker.actor import UPDATE_INFO
from verl_opd.integration.worker.diagnostics import settle_kinds
from verl_opd.runs.states import KLScale
from verl_opd.training.host import Metrics, UpdateInfo
from verl_opd.training.run import TrainingRun


def filling_batches(spec: RunSpec, has_critic: bool) -> AbstractContextManager[None]:
    """verl would fill a batch up to whole mini-batches of its own size, and count no micro-batches."""

    def fill(batch: KVBatchMeta, verls_multiple: int, stop_id: int) -> KVBatchMeta:
        rows, updates = spec.batching.rows_multiple, spec.batching.updates
        multiple = rows * updates if updates and not has_critic else math.lcm(verls_multiple, rows)
        return upsample_batch_to_divisible_size(batch, multiple, stop_id)

    return replaced(trainer_base, "upsample_batch_to_divisible_size", fill)


def old_policy(config: DictConfig, verls_step: Callable[[KVBatchMeta], KVBatchMeta], batch: KVBatchMeta) -> KVBatchMeta:
    """In bypass mode, verl's step would only copy the sampler's log-probs."""
    with replaced(config.algorithm.rollout_correction, "bypass_mode", False):
        return verls_step(batch)


def advantages(
    trainer: trainer_base.PPOTrainer, spec: RunSpec, run: TrainingRun[KVBatchMeta], batch: KVBatchMeta, metrics: Metrics
) -> KVBatchMeta:
    algorithm, controller = trainer.config.algorithm, getattr(trainer, "kl_ctrl_in_reward", None)
    data = fetch(batch, list(dict.fromkeys([*reward_advantages.INPUT_FIELDS, *row_fields.sources(spec)])))
    with _kept_in(run.state.kl_scale, controller, algorithm.kl_ctrl.kl_coef):
        fields, more_metrics = reward_advantages.advantage_fields(data, batch.keys, algorithm, spec, controller)
    metrics.update(more_metrics)
    if spec.objective.task_rewards:
        run.updater.note_advantages(are_all_zero=not fields["advantages"].values().any())
    else:
        run.updater.note_advantages(are_all_zero=spec.objective.uses_rewards and row_fields.rewards_are_tied(data))
    fields.update(row_fields.row_fields(data, batch, spec))
    return tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)


def batch_functions(workers: Any, spec: RunSpec, run: TrainingRun[KVBatchMeta], batch: KVBatchMeta) -> KVBatchMeta:
    """Stores the results of the functions of the whole batch. `workers` is verl's group of the student's ranks."""
    if not spec.objective.batch_functions:
        return batch
    update = run.updater.info
    from_ranks, data = ranks.gather_fields(workers, batch, update), fetch(batch, whole_batch.input_fields(spec))
    call = partial(run.functions.on_whole_batch, update=update)
    fields = whole_batch.results(data, batch.keys, from_ranks, spec, call)
    return tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)


@contextmanager
def _kept_in(scale: KLScale, controller: AdaptiveKLController, first_coef: float) -> Iterator[None]:
    """verl saves no controller, so the run holds the state of one that adapts."""
    if not (isinstance(controller, AdaptiveKLController) and first_coef):
        yield
        return
    controller.value = first_coef * scale.factor
    yield
    scale.factor = float(controller.value / first_coef)


def update(
    verls_update: Callable[[KVBatchMeta, Metrics], KVBatchMeta], batch: KVBatchMeta, metrics: Metrics, info: UpdateInfo
) -> KVBatchMeta:
    batch.extra_info[UPDATE_INFO] = info
    batch = verls_update(batch, metrics)
    settle_kinds(metrics)
    return batch
