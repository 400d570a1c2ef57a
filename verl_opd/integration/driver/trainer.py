"""Our subclass of each of verl's three trainers. verl keeps the loop; these only forward its events to the run."""

from functools import partial
from typing import Any

from omegaconf import DictConfig
from transfer_queue import KVBatchMeta
from transformers import set_seed
from verl.trainer.ppo.v1.trainer_base import get_trainer_cls, register_trainer

from verl_opd.config.lookups import TRAINER_MODES, TRAINER_PREFIX, TRANSFORMERS_ROLLOUT
from verl_opd.config.loop import loop_of
from verl_opd.config.seeds import derived_seed
from verl_opd.integration.driver import building, dispatching, given_rows, passes, repeatable, wiring
from verl_opd.integration.driver.host import VerlEngines, VerlLoop, VerlRanks
from verl_opd.integration.driver.rewards import BatchRewards
from verl_opd.integration.driver.storage import VerlStorage
from verl_opd.integration.replacing import replaced
from verl_opd.integration.rollout.scoring import metrics_of_the_scored
from verl_opd.training.host import Host, Metrics
from verl_opd.training.run import TrainingRun


def _forwarding(verls: Any) -> type:
    class DistillationTrainer(verls):
        def __init__(self, config: DictConfig) -> None:
            # verl branches on the literal name of the mode.
            config.trainer.v1.trainer_mode = config.trainer.v1.trainer_mode.removeprefix(TRAINER_PREFIX)
            self.spec = building.checked_spec(config)
            super().__init__(config)
            if config.trainer.seed is not None:
                set_seed(derived_seed(config.trainer.seed, "driver"))  # for a user's data set, sampler or estimator
                repeatable.sample_rows_as_sent(self.replay_buffer)
            self.loop = VerlLoop(self, self.spec, super()._add_batch_to_generate)
            storage = VerlStorage(self, super()._save_checkpoint)
            self.ranks = VerlRanks(self, self.spec)
            host = Host(self.loop, storage, VerlEngines(self), self.ranks)
            self.run: TrainingRun[KVBatchMeta] = TrainingRun(self.spec, loop_of(config), host)
            self.rewards = BatchRewards(self.run)
            wiring.watch_buffer(self.replay_buffer, self.run, self.rewards)

        def init(self) -> None:
            with building.set_up(self, self.spec) as data_warnings:
                super().init()
                self.ranks.start_dedicated_teachers()
            self.loop.end_with_the_epochs()
            self.rewards.watch(self.reward_loop_manager)
            self.run.start(data_warnings)
            super().on_init_end()

        def _init_resource_pool_mgr(self) -> None:
            with building.pools_and_workers(self, self.spec):
                super()._init_resource_pool_mgr()

        def on_init_end(self) -> None:
            """It sends the weights, so `init` calls verl's once the run has loaded them."""

        def fit(self, agent_loop_manager: Any) -> None:
            agent_loop_manager.try_the_pool()
            dispatching.watch_dispatch(agent_loop_manager, self.replay_buffer, self.run, self.spec)
            # vLLM samples more slowly with a seed for each request, and would still not repeat itself.
            is_seeded = self.config.trainer.seed is not None
            if is_seeded and self.config.actor_rollout_ref.rollout.name == TRANSFORMERS_ROLLOUT:
                repeatable.number_prompts(agent_loop_manager, self.loop)
            self.run.fit(partial(super().fit, agent_loop_manager))

        def on_train_begin(self) -> None:
            wiring.watch_logger(self.logger, self.run)
            self.run.training_begins()
            with wiring.without_warm_up(self.config):
                super().on_train_begin()

        def on_step_begin(self) -> None:
            self.run.step_begins()
            super().on_step_begin()

        def step(self, metrics: Metrics, timing_raw: Metrics) -> KVBatchMeta:
            with replaced(self, "use_reference_policy", self.use_reference_policy):
                batch = self.run.step(metrics, partial(super().step, metrics, timing_raw))
            if not (self.spec.runs_old_log_prob_pass or self.spec.bypass_mode):
                del timing_raw["old_log_prob"]
            return given_rows.as_padding(batch) if self.spec.given else batch

        def _add_batch_to_generate(self) -> None:
            self.run.send_batch()

        def on_sample_end(self) -> None:
            self.run.sampled(super().on_sample_end)

        def _balance_batch(self, batch: KVBatchMeta, *arguments: Any, **options: Any) -> KVBatchMeta:
            balance = super()._balance_batch
            with passes.filling_batches(self.spec, self.use_critic):
                batch = self.run.share_out(
                    self.rewards.without_failed_rows(batch), lambda rows: balance(rows, *arguments, **options)
                )
            self.use_reference_policy = self.run.updater.needs_reference  # until `step` ends
            return batch

        def _compute_old_log_prob(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
            verls_step = partial(super()._compute_old_log_prob, metrics=metrics)
            return self.run.updater.old_log_probs(
                batch, partial(passes.old_policy, self.config, verls_step), verls_step
            )

        def _compute_advantage(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
            batch = passes.advantages(self, self.spec, self.run, batch, metrics)
            return passes.batch_functions(self.actor_rollout_wg, self.spec, self.run, batch)

        def _update_actor(self, batch: KVBatchMeta, metrics: Metrics) -> KVBatchMeta:
            return self.run.updater.update(metrics, partial(passes.update, super()._update_actor, batch, metrics))

        def _save_checkpoint(self) -> None:
            self.run.save()

        def on_step_end(self) -> None:
            self.run.step_ends(super().on_step_end)

        def _validate(self) -> Metrics:
            return self.run.validate(super()._validate)

        def _val_metrics_update(self, *arguments: Any, **options: Any) -> Metrics:
            return metrics_of_the_scored(super()._val_metrics_update, *arguments, **options)

    return DistillationTrainer


for _mode in TRAINER_MODES:
    register_trainer(TRAINER_PREFIX + _mode)(_forwarding(get_trainer_cls(_mode)))
