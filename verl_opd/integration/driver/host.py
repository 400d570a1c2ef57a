"""verl's trainer as the host of a run. `training.host` says what each method must do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from transfer_queue import KVBatchMeta
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils.debug import marked_timer

from verl_opd.config.spec import RunSpec
from verl_opd.integration.cluster import stop_request
from verl_opd.integration.cluster.worker_warnings import WorkerWarnings
from verl_opd.integration.driver import given_rows, ranks, rewards
from verl_opd.integration.driver.dedicated import DedicatedTeachers
from verl_opd.integration.driver.scored_batch import ScoredBatch
from verl_opd.integration.driver.stored_rows import queued_prompts
from verl_opd.integration.replacing import replaced
from verl_opd.integration.worker.report import RankReport
from verl_opd.runs.learning import Updates
from verl_opd.selftest.evidence import Evidence
from verl_opd.training.host import RowCounts
from verl_opd.training.reports import AgentReport

_SECONDS_FOR_RANKS = 30


class VerlLoop:
    def __init__(self, trainer: PPOTrainer, spec: RunSpec, send_batch: Callable[[], None]) -> None:
        self._trainer, self._send_batch = trainer, send_batch
        self._launch = trainer.config.verl_opd.launch_marker
        self._warnings = WorkerWarnings(spec.launch_marker)
        self.scheduled_steps = 0

    def end_with_the_epochs(self) -> None:
        """verl saves and validates at `total_training_steps`, and not where the epochs run out."""
        trainer = self._trainer
        self.scheduled_steps = trainer.total_training_steps
        in_all_epochs = trainer.steps_per_epoch * trainer.config.trainer.total_epochs
        trainer.total_training_steps = min(self.scheduled_steps, in_all_epochs)

    @property
    def step(self) -> int:
        return int(self._trainer.global_steps)

    @property
    def batch_in_step(self) -> int:
        return int(self._trainer.local_trigger_step)

    @property
    def last_step(self) -> int:
        return int(self._trainer.total_training_steps)

    @property
    def training_prompts(self) -> int:
        return len(self._trainer.train_dataset)

    @property
    def validation_prompts(self) -> int:
        return len(self._trainer.val_dataset)

    def resolved_config(self) -> Any:
        tree: Any = OmegaConf.to_container(self._trainer.config, resolve=True)
        tree["verl_opd"]["last_step"] = self.last_step  # no key says where the epochs run out
        return tree

    def timed(self, name: str) -> AbstractContextManager[object]:
        return marked_timer(name, getattr(self._trainer, "timing_raw", {}))  # there is none before the first step

    def queued_prompts(self) -> dict[str, bool]:
        return {uid: tag.get("status") == "finished" for uid, tag in queued_prompts().items()}

    def send_prompts(self, count: int) -> None:
        with replaced(self._trainer.config.data, "train_batch_size", count):
            self._send_batch()

    def take_agent_reports(self, of_validation: bool) -> list[AgentReport]:
        return list(self._trainer.agent_loop_manager.take_reports(of_validation))

    def take_workers_warnings(self) -> list[str]:
        return self._warnings.take()

    def listen_for_signals(self) -> None:
        stop_request.start_listening(self._launch)

    def received_signal(self) -> str | None:
        return stop_request.received_signal(self._launch)


class VerlEngines:
    def __init__(self, trainer: PPOTrainer) -> None:
        self._trainer, self._are_separate = trainer, trainer.trainer_mode == "separate_async"

    def wake(self, version: int) -> None:
        if self._are_separate:
            self._trainer.standalone_checkpoint_manager.update_weights(version)
        else:
            self._trainer.checkpoint_manager.update_weights(version)
            self._trainer.checkpoint_manager.resume_generation_replicas()

    def rest(self) -> None:
        if not self._are_separate:
            self._trainer.checkpoint_manager.abort_replicas()
            self._trainer.checkpoint_manager.sleep_replicas()
        elif self._trainer.current_mode.value == "rollout":
            self._trainer.switch_to_trainer()


class VerlRanks:
    def __init__(self, trainer: PPOTrainer, spec: RunSpec) -> None:
        self._trainer, self._spec = trainer, spec
        self._reports: list[RankReport] = []  # of the last update
        self._dedicated: DedicatedTeachers | None = None

    def start_dedicated_teachers(self) -> None:
        if self._spec.dedicated_teachers:
            self._dedicated = DedicatedTeachers(self._trainer, self._spec)

    @property
    def tokenizer(self) -> object:
        return self._trainer.tokenizer

    def require_alive(self) -> None:
        workers = self._trainer.actor_rollout_wg.workers
        ray.get([rank.__ray_ready__.remote() for rank in workers], timeout=_SECONDS_FOR_RANKS)

    def count_rows(self, batch: KVBatchMeta) -> RowCounts:
        return given_rows.count(batch)

    def rewards(self, batch: KVBatchMeta) -> dict[str, list[float]]:
        return rewards.of_scored_rows(batch)

    @contextmanager
    def filled_up(self, batch: KVBatchMeta) -> Iterator[KVBatchMeta]:
        multiple, stop = self._spec.batching.rows_multiple, self._trainer.tokenizer.eos_token_id
        whole = upsample_batch_to_divisible_size(batch, multiple, stop)
        yield whole
        if len(whole) > len(batch):
            tq.kv_clear(keys=whole.keys[len(batch) :], partition_id=batch.partition_id)

    def score_students_top(self, batch: KVBatchMeta, waiting: Callable[[], None]) -> None:
        self._trainer.actor_rollout_wg.find_top_k(batch)
        self._trainer.agent_loop_manager.score_chosen_ids(batch, waiting)

    def score(self, batch: KVBatchMeta, is_trained_on: bool) -> dict[int, str]:
        if self._dedicated:
            self._trainer.actor_rollout_wg.receive_shipments(self._dedicated.score(batch, is_trained_on))
        return ranks.score_with_teachers(self._trainer.actor_rollout_wg, batch, is_trained_on)

    def compare(self, batch: KVBatchMeta) -> None:
        ranks.compare_with_teachers(self._trainer.actor_rollout_wg, batch)

    def keep_old_policy(self) -> None:
        self._trainer.actor_rollout_wg.save_model_to_cpu(0)

    def take_updates(self) -> Updates:
        self._reports = ranks.take_reports(self._trainer.actor_rollout_wg)
        return self._reports[0].updates

    def learnt_rows(self, batch: KVBatchMeta) -> ScoredBatch:
        reports, self._reports = self._reports, []
        scored = ranks.scored(batch, reports, self._spec)
        if self._spec.is_selftest:
            evidence, step = Evidence(self._spec.run_folder), self._trainer.global_steps
            evidence.add_answers(step, list(scored.answers(batch.tags)))
            if step == 1:
                evidence.add_ranks(self._trainer.actor_rollout_wg.examine_rank())
        return scored

    def compared_rows(self, batch: KVBatchMeta) -> ScoredBatch:
        return ranks.scored(batch, ranks.take_reports(self._trainer.actor_rollout_wg), self._spec)
