"""The trainer's part in given answers: choosing their prompts, and keeping their rows out of verl's own work."""

import json
from itertools import compress
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig
from transfer_queue import KVBatchMeta

from verl_opd.config.given import GivenAnswers
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.driver.checkpointing import queued
from verl_opd.integration.driver.queue_order import keep_given_rows_in_place
from verl_opd.integration.driver.rollout_engines import RolloutEngines

# verl's metrics of rollouts and rewards. It has no way to log none of them.
OF_ROLLOUTS = (
    *("critic/", "response/", "response_length", "prompt_length/", "num_turns/", "variance_proxy/"),
    *("training/num_turns/", "training/off_policy/trajectory_", "training/rollout_probs_", "training/rollout_actor_"),
)


class GivenRows(RolloutEngines):
    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._sampled_prompts: set[str] = set()  # by uid, those that may still need a rollout engine
        self._given_prompts: set[str] = set()
        if self.spec.given and self.trainer_mode != "sync":
            keep_given_rows_in_place(self.replay_buffer, self._given_prompts)

    def fit(self, agent_loop_manager: Any) -> None:
        """New prompts, refills, those of a resume and those of a validation all pass through this one call."""
        dispatch = agent_loop_manager.generate_sequences

        def dispatch_with_sources(prompts: Any) -> Any:
            if "validate" in prompts or self._choose_sources(self.spec.given, prompts):
                self.wake_rollouts()
            return dispatch(prompts)

        if self.spec.given:
            agent_loop_manager.generate_sequences = dispatch_with_sources
        super().fit(agent_loop_manager)

    def _choose_sources(self, given: GivenAnswers, prompts: Any) -> bool:
        """Marks each prompt, and says whether the student will answer any."""
        texts = zip(prompts["raw_prompt"], prompts[given.column], strict=True)
        is_given = [
            given.chooses(step, json.dumps(text, sort_keys=True, default=lambda _: None))
            for step, text in zip(self._steps_of(len(prompts)), texts, strict=True)
        ]
        prompts[batch_layout.GIVEN] = torch.tensor(is_given, dtype=torch.long)[:, None]
        if self.trainer_mode != "sync":
            self._given_prompts.update(compress(prompts["uid"], is_given))
        if given.share_at(self.global_steps):
            self._sampled_prompts |= {uid for uid, its in zip(prompts["uid"], is_given, strict=True) if not its}
        return not all(is_given)

    def _steps_of(self, count: int) -> list[int]:
        """The steps that the latest prompts are meant for. The async modes send them some batches ahead."""
        if self.trainer_mode == "sync":
            return [self.global_steps] * count
        waiting = sum(bool(tag.get("is_prompt")) for tag in queued("train").values())
        size = self.config.data.train_batch_size
        return [self.global_steps + place // size for place in range(waiting - count, waiting)]

    def rollouts_can_rest(self) -> bool:
        if not (self.spec.given and self.spec.given.share_at(self.global_steps)):
            return False
        self._sampled_prompts &= {uid for uid, tag in queued("train").items() if tag.get("status") != "finished"}
        return not self._sampled_prompts

    def expected_episodes(self, prompts: int) -> int:
        """A given answer is one row, however many samples the other prompts get."""
        share = self.spec.given.share_at(self.global_steps) if self.spec.given else 0
        return round(prompts * (share + (1 - share) * self.spec.batching.training_samples))

    def has_own_rows(self, batch: Any) -> bool:
        return not self.spec.given or not all(given or tag.get("is_padding") for given, tag in self._marked(batch))

    def _marked(self, batch: Any) -> list[tuple[bool, dict[str, Any]]]:
        """For each row, whether it is given, and its tag. A padding row has the fields of some other row."""
        data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=[batch_layout.GIVEN])
        marks = zip(batch_layout.is_given(data).tolist(), batch.tags, strict=True)
        return [(is_given and not tag.get("is_padding"), tag) for is_given, tag in marks]

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *arguments: Any, **options: Any) -> None:
        if not (given := self.spec.given):
            return super()._compute_metrics(batch, metrics, *arguments, **options)
        marked, has_own_rows = self._marked(batch), self.has_own_rows(batch)
        if has_own_rows:  # verl leaves padding rows out of these metrics
            tags = [tag | {"is_padding": True} if is_given else tag for is_given, tag in marked]
            batch = KVBatchMeta(partition_id=batch.partition_id, keys=batch.keys, tags=tags)
        super()._compute_metrics(batch, metrics, *arguments, **options)
        for name in [] if has_own_rows else [name for name in metrics if name.startswith(OF_ROLLOUTS)]:
            del metrics[name]
        metrics["off_policy/share"] = sum(is_given for is_given, _ in marked) / self.config.data.train_batch_size
        metrics["off_policy/scheduled_share"] = given.share_at(self.global_steps)
        if self.global_steps == given.steps and given.steps < self.total_training_steps:
            self.notify(f"The given answers end with step {given.steps}. From now on the student writes its own.")
