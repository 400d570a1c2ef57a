"""One mixin over verl's three trainers. verl keeps the loop; this adds the teacher and skips what is not needed."""

import logging
import math
from dataclasses import replace
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import DictConfig
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_base import get_trainer_cls, register_trainer
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.debug import marked_timer

from verl_opd.config.devices import cpus_per_device
from verl_opd.config.lookups import TEACHER_KL_METRIC, TRAINER_MODES, TRAINER_PREFIX
from verl_opd.config.spec import EnvironmentSpec, spec_of
from verl_opd.errors import UserError
from verl_opd.integration.cluster.reservations import devices_reserved
from verl_opd.integration.driver import ranks, reward_advantages
from verl_opd.integration.driver.checkpointing import Checkpointing
from verl_opd.integration.driver.given_rows import OF_ROLLOUTS, GivenRows
from verl_opd.integration.driver.records import RecordKeeping
from verl_opd.integration.driver.rewards import Rewards
from verl_opd.integration.driver.rollout_watch import RolloutWatch
from verl_opd.integration.driver.scored_batch import ScoredBatch
from verl_opd.integration.driver.stopping import Stopping
from verl_opd.integration.plugin import require_hooks
from verl_opd.integration.registries.user_libraries import import_user_libraries
from verl_opd.integration.replacing import replaced
from verl_opd.integration.worker.actor import UPDATE_INFO, ActorWorker
from verl_opd.integration.worker.diagnostics import settle_kinds
from verl_opd.integration.worker.loss import UpdateInfo
from verl_opd.objectives.needs import Input
from verl_opd.runs.folder import PositionKL, Sample
from verl_opd.runs.marker import require_marker
from verl_opd.selftest.evidence import Evidence

_POLL_SECONDS = 0.25  # verl's 2 s would dominate a short step
_TRAINING_SAMPLES, _VALIDATION_SAMPLES = 2, 4


class DistillationTrainerMixin(Stopping, RecordKeeping, Checkpointing, GivenRows, Rewards):
    """One of verl's trainers follows it in each class that is registered below."""

    def __init__(self, config: DictConfig) -> None:
        # verl branches on the literal name of the mode.
        config.trainer.v1.trainer_mode = config.trainer.v1.trainer_mode.removeprefix(TRAINER_PREFIX)
        require_hooks()
        import_user_libraries(config.actor_rollout_ref.model.external_lib)
        self.spec = spec_of(config)
        require_marker(self.spec.launch_marker)
        _require_one_node_for_own_environment(self.spec.environment)
        super().__init__(config)
        self.use_teacher_policy = any(teacher.placement.in_pool for teacher in self.spec.teachers)
        self.use_reference_policy = self.spec.objective.need_of(Input.REFERENCE) is not None
        self._watch = RolloutWatch(self.spec, config.data.train_batch_size, self.notify, self.warn)
        self._watch_replay_buffer()
        self._is_all_given = self._rewards_are_tied = False  # of the batch that is being learnt
        self._samples: list[Sample] = []
        self._position_kl: PositionKL | None = None
        self._unrecorded: dict[str, Any] = {}  # the metrics of a step that is learnt and not yet logged

    def _init_resource_pool_mgr(self) -> None:
        # verl reads from these two keys whether to make room for a teacher pool and for a reference model.
        with (
            replaced(self.config.distillation, "enabled", self.use_teacher_policy),
            replaced(self.config.actor_rollout_ref.actor, "use_kl_loss", self.use_reference_policy),
        ):
            super()._init_resource_pool_mgr()
        for role, stock in self.role_worker_mapping.items():
            if role != Role.Critic:
                bases = (ActorWorker, stock.__ray_actor_class__)
                self.role_worker_mapping[role] = ray.remote(type("ActorWorker", bases, {"spec": self.spec}))

    def _setup(self) -> None:
        # With hybrid_engine=false, verl passes this logger an argument that raises at level INFO.
        logging.getLogger("verl.trainer.ppo.v1.trainer_separate_async").setLevel(logging.WARNING)
        with devices_reserved(cpus_per_device(self.config)):
            super()._setup()
        self.show_workers_warnings()
        self.distillation_config = omega_conf_to_dataclass(self.config.distillation)

    def _watch_replay_buffer(self) -> None:
        """The buffer has no hook for its waiting, nor validation for its batches."""
        buffer = self.replay_buffer
        buffer.poll_interval = _POLL_SECONDS
        sample, wait = buffer.sample, getattr(buffer, "_wait_for_next_poll", None)

        def watched_wait(*arguments: Any) -> Any:
            self.stop_if_asked()
            self._watch.glance(self.agent_loop_manager)
            self.show_activity(self._watch.activity)
            return wait and wait(*arguments)

        def watched_sample(global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
            self.show_activity(self._watch.activity)
            try:
                batch, metrics = sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
            finally:
                self._watch.look(self.agent_loop_manager)  # names the cause when no rollout came back at all
            self._watch.require_some(batch.keys)
            if partition_id == "val":
                self._compare_validation_batch(batch)
            return batch, metrics

        buffer.sample, buffer._wait_for_next_poll = watched_sample, watched_wait

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> Any:
        with self._watch.step(self.expected_episodes(self.config.data.train_batch_size), metrics):
            batch = super().step(metrics, timing_raw)
        metrics.update({f"training/{name}": count for name, count in vars(self.progress).items()})
        self._unrecorded = {name: value for name, value in metrics.items() if not name.startswith(OF_ROLLOUTS)}
        return batch

    def _get_required_batch_multiple(self, dp_size: int) -> int:
        if self.spec.batching.updates and not self.use_critic:
            return self.spec.batching.rows_multiple * self.spec.batching.updates
        return math.lcm(super()._get_required_batch_multiple(dp_size), self.spec.batching.rows_multiple)

    def _balance_batch(self, *arguments: Any, **options: Any) -> Any:
        batch = super()._balance_batch(*arguments, **options)
        self._is_all_given = not self.has_own_rows(batch)
        # The first moment at which each row has its rank, and outside verl's own timers.
        if self.spec.teachers:
            with marked_timer("teacher", self.timing_raw):
                self._score_with_teachers(batch)
        return batch

    def _compute_old_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        if self.spec.runs_old_log_prob_pass and self._is_all_given and not self._functions_need(Input.OLD_LOG_PROBS):
            if self.parameter_sync_step > 1 and self.local_trigger_step == 0:
                self.actor_rollout_wg.save_model_to_cpu(0)  # the step's later mini-batches may need the old policy
        elif self.spec.runs_old_log_prob_pass:
            with replaced(self.config.algorithm.rollout_correction, "bypass_mode", False):
                batch = super()._compute_old_log_prob(batch, metrics)
        # This puts the sampler's log-probs in `old_log_probs`.
        return super()._compute_old_log_prob(batch, metrics) if self.spec.bypass_mode else batch

    def _compute_ref_log_prob(self, batch: Any, metrics: dict[str, Any]) -> Any:
        if self._is_all_given and not self._functions_need(Input.REFERENCE):
            return batch
        return super()._compute_ref_log_prob(batch, metrics)

    def _functions_need(self, wanted: Input) -> bool:
        """Of all that reads a given answer, only a user's function can need another pass."""
        objective = self.spec.objective
        needs = [need.input for function in objective.functions for need in function.needs]
        return wanted in needs or (wanted is Input.OLD_LOG_PROBS and objective.registered_loss is not None)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        fields, more_metrics = reward_advantages.advantage_fields(
            _fetch(batch, reward_advantages.INPUT_FIELDS),
            batch.keys,
            self.config.algorithm,
            self.spec,
            getattr(self, "kl_ctrl_in_reward", None),
        )
        metrics.update(more_metrics)
        has_rewards = self.spec.objective.task_rewards and not self._is_all_given
        self._rewards_are_tied = has_rewards and not fields["advantages"].values().any()
        return tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)

    def _step_once(self, metrics: dict[str, Any], timing_raw: dict[str, float], sample_batch_size: int) -> Any:
        batch = super()._step_once(metrics, timing_raw, sample_batch_size)
        if not (self.spec.runs_old_log_prob_pass or self.spec.bypass_mode):
            del timing_raw["old_log_prob"]
        return batch

    def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
        self.show_activity("updating the student")
        coef = 1.0
        if term := self.spec.objective.teacher_term:
            coef = metrics["actor/distillation/teacher_coef"] = term.coef_at(self.global_steps, self.scheduled_steps)
        batch.extra_info[UPDATE_INFO] = UpdateInfo(
            teacher_coef=coef,
            progress=(self.global_steps - 1) / self.scheduled_steps,
            ends_batch=self.local_trigger_step == self.parameter_sync_step - 1,
            is_all_given=self._is_all_given,
        )
        try:
            batch = super()._update_actor(batch, metrics)
        except UserError:
            self.count_updates(self._reports()[0].updates)
            raise

        settle_kinds(metrics)
        reports = self._reports()
        updates = reports[0].updates
        # Only a function of the user's choice can make a gradient 0 while there is something to learn.
        is_a_tie = self._rewards_are_tied or not any(each.slot.takes_fields for each in self.spec.objective.functions)
        self.count_updates(replace(updates, tied=updates.zero_gradient) if is_a_tie else updates)
        scored = self._scored(batch, reports)
        if self.spec.is_selftest:
            self._leave_evidence(batch, scored)
        if not self.spec.old_policy_is_recomputed:
            metrics.update(scored.sampler_mismatch_metrics())
        metrics.update(scored.metrics_by_teacher() | scored.alignment_metrics())
        self.progress.tokens += scored.tokens
        splits = (scored.samples(split, _TRAINING_SAMPLES, self.tokenizer) for split in ("train", "given"))
        self._samples, self._position_kl = [sample for split in splits for sample in split], scored.position_kl()
        return batch

    def _leave_evidence(self, batch: Any, scored: ScoredBatch) -> None:
        evidence = Evidence(self.spec.run_folder)
        evidence.add_answers(self.global_steps, list(scored.answers(batch.tags)))
        if self.global_steps == 1:
            evidence.add_ranks(self.actor_rollout_wg.examine_rank())

    def _score_with_teachers(self, batch: Any, is_trained_on: bool = True) -> None:
        self.show_activity("the teacher is scoring")
        for index, symptom in ranks.score_with_teachers(self.actor_rollout_wg, batch, is_trained_on).items():
            teacher = self.spec.teachers[index]
            raise UserError(
                f"The output of the teacher {teacher.name} ({teacher.url or teacher.model_path}) is {symptom}. "
                "Its weights are lost or broken: check its files, or restart its server."
            )

    def _save_checkpoint(self) -> None:
        self.show_activity("saving a checkpoint")
        if self._unrecorded:
            self.hold_step(self._unrecorded, self._samples, self._position_kl)
        super()._save_checkpoint()

    def _reports(self) -> list[Any]:
        return ranks.take_reports(self.actor_rollout_wg)

    def _scored(self, batch: Any, reports: list[Any]) -> ScoredBatch:
        return ranks.scored(batch, reports, self.spec)

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *arguments: Any, **options: Any) -> None:
        super()._compute_metrics(batch, metrics, *arguments, **options)
        self.record_step(metrics, self._samples, self._position_kl)
        self._unrecorded = {}
        self.drop_held_step()

    def _validate(self) -> dict[str, float]:
        with self.postponing_a_stop():
            self.stop_if_asked()
            self._validation: list[ScoredBatch] = []
            metrics: dict[str, float] = {}
            with self._watch.validation(len(self.val_dataset) * self.spec.batching.validation_samples, metrics):
                metrics.update(super()._validate())
            scored, self._validation = self._validation, []
            if self.spec.teachers and (tokens := sum(batch.taught_tokens for batch in scored)):
                metrics[TEACHER_KL_METRIC] = sum(batch.total_teacher_kl() for batch in scored) / tokens
            samples = scored[0].samples("val", _VALIDATION_SAMPLES, self.tokenizer)
            self.record_step(metrics, samples)
            self.note_validation(metrics)
            return metrics
        return {}

    def _compare_validation_batch(self, batch: Any) -> None:
        if not self.spec.teachers:
            self._validation.append(self._scored(batch, self._reports()))
            return
        padded = upsample_batch_to_divisible_size(batch, self.spec.batching.rows_multiple, self.tokenizer.eos_token_id)
        with self.devices_for_training():
            self._score_with_teachers(padded, is_trained_on=False)
            ranks.compare_with_teachers(self.actor_rollout_wg, padded)
        self._validation.append(self._scored(padded, self._reports()))
        if len(padded) > len(batch):
            tq.kv_clear(keys=padded.keys[len(batch) :], partition_id=batch.partition_id)


def _require_one_node_for_own_environment(environment: EnvironmentSpec | None) -> None:
    """A cluster may have more nodes than the config asks for, and verl puts agent workers on all of them."""
    nodes = sum(node["Alive"] and node["Resources"].get("CPU", 0) > 0 for node in ray.nodes())
    if environment and environment.app and nodes > 1:
        raise UserError(
            f"openenv.app is served on one machine's loopback, and this Ray cluster has {nodes} nodes. "
            "Start the server yourself, and set openenv.app=null and openenv.url to its address."
        )


def _fetch(batch: Any, fields: list[str]) -> Any:
    """Those of `fields` that the batch has."""
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)


for _mode in TRAINER_MODES:
    register_trainer(TRAINER_PREFIX + _mode)(
        type(f"DistillationTrainer_{_mode}", (DistillationTrainerMixin, get_trainer_cls(_mode)), {})
    )
