"""The trainer's part in checkpoints: loading the planned one, saving, and deleting those that are not kept."""

import copy
import math
from contextlib import ExitStack
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.comparable_scores import conditions_of, spare_steps
from verl_opd.config.fingerprints import fingerprints_of
from verl_opd.errors import UserError
from verl_opd.integration.replacing import replaced
from verl_opd.runs.checkpoints import CheckpointLedger, Progress
from verl_opd.runs.data_position import restore_position
from verl_opd.runs.history import make_way
from verl_opd.runs.resume import Checkpoint, Origin
from verl_opd.secrecy import hide_secrets

_VerlTrainer: Any = object


class Checkpointing(_VerlTrainer):
    """A mixin over verl's trainers. Their checkpoint callback would not do: it fires before validation."""

    total_training_steps: int

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._ledger = CheckpointLedger(self.spec.run_folder)
        self.progress = Progress()
        self.saved: Checkpoint | None = None  # the last one that this launch has loaded or written
        self._gradient_steps_saved = 0
        self._may_have_spares = True
        self._loader_before_step: Any = None
        self._surplus_prompts = 0

    @cached_property
    def _stored_config(self) -> Any:
        """Made when first needed, since a model on the hub has no fingerprint until it is downloaded."""
        config: Any = OmegaConf.to_container(self.config, resolve=True)
        known = {name: found for name, found in config["verl_opd"]["fingerprints"].items() if found}
        config["verl_opd"]["fingerprints"] = fingerprints_of(dict(settings_of(config))) | known
        return config

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        self.scheduled_steps = self.total_training_steps
        # verl saves and validates at this step, and not where the epochs run out.
        self.total_training_steps = min(self.scheduled_steps, self.steps_per_epoch * self.config.trainer.total_epochs)

    def _load_checkpoint(self) -> None:
        trainer, resume = self.config.trainer, self.spec.resume
        if not resume:
            self.global_steps = 0
            return
        checkpoint, origin = resume.checkpoint, resume.checkpoint.origin()
        # Only now is it known which prompts pass the filter.
        data_is_new = resume.data_is_new or (origin and origin.prompts not in (None, len(self.train_dataset)))
        if data_is_new and self.total_training_steps <= checkpoint.step and not trainer.val_only:
            raise UserError(
                f"The run is at step {checkpoint.step}, and on the new data it ends at step "
                f"{self.total_training_steps}. Raise trainer.total_epochs or trainer.total_training_steps."
            )
        restore = (lambda state: None) if data_is_new else partial(restore_position, self.train_dataloader)
        with (
            replaced(trainer, "resume_mode", "resume_path"),
            replaced(trainer, "resume_from_path", str(checkpoint.path)),
            replaced(self, "train_dataloader", SimpleNamespace(load_state_dict=restore)),
            # Only the async modes load the prompts that were in flight.
            replaced(self, "trainer_mode", "sync" if data_is_new or trainer.val_only else self.trainer_mode),
        ):
            super()._load_checkpoint()
        if unfinished := list(queued("val")):  # of a validation that a stop cut short
            tq.kv_clear(keys=unfinished, partition_id="val")
        self.progress = Progress.load(checkpoint.path)
        self.saved, self._gradient_steps_saved = checkpoint, self.progress.gradient_steps

    def _reissue_inflight_prompts(self, partition_id: str = "train") -> int:
        """Also the finished ones: their saved scores may come from a teacher that was failing, or from another k."""
        in_queue = queued(partition_id)
        if prompts := {key: tag | {"status": "pending"} for key, tag in in_queue.items() if tag.get("is_prompt")}:
            tq.kv_batch_put(keys=list(prompts), partition_id=partition_id, tags=list(prompts.values()))
        return super()._reissue_inflight_prompts(partition_id)

    def _add_async_warmup_batches(self, num_warmup_batches: float) -> None:
        window = math.floor(num_warmup_batches * self.config.data.train_batch_size)
        self._surplus_prompts = max(0, self._restored_tq_prompt_count - window)
        super()._add_async_warmup_batches(num_warmup_batches)

    def _add_batch_to_generate(self) -> None:
        """A run that stopped in mid-step has queued that step's prompts already. More would make rollouts staler."""
        batch_size = self.config.data.train_batch_size
        ahead = min(self._surplus_prompts, batch_size)
        self._surplus_prompts -= ahead
        if not ahead:
            super()._add_batch_to_generate()
        elif ahead < batch_size:
            self._add_prompts_to_generate(batch_size - ahead)

    def on_step_begin(self) -> None:
        if self.trainer_mode == "sync":  # the async modes save the prompts in flight instead
            self._loader_before_step = copy.deepcopy(self.train_dataloader.state_dict())
        super().on_step_begin()

    def _save_checkpoint(self) -> None:
        trainer, step = self.config.trainer, self.global_steps
        if self.has_learnt_since_saving:
            self.delete_spare_checkpoints(making_room=True)
        make_way(self._ledger, step)
        path = self._ledger.path(step)
        self.progress.save(path)
        Origin(hide_secrets(self._stored_config), len(self.train_dataset)).save(path)
        with ExitStack() as stack:
            # verl would delete the old weights before it is known that the new ones are sound.
            for key in ("max_actor_ckpt_to_keep", "max_critic_ckpt_to_keep"):
                if trainer.get(key):
                    stack.enter_context(replaced(trainer, key, None))
            super()._save_checkpoint()
        self._ledger.add(step)
        self.saved, self._gradient_steps_saved = Checkpoint(path), self.progress.gradient_steps
        self._may_have_spares = True

    def save_earlier_step(self, step: int, rewinds_data: bool) -> None:
        """With `rewinds_data`, a resume repeats the prompts of the step that is under way."""
        loader = self.train_dataloader
        if rewinds_data and self._loader_before_step:
            loader = SimpleNamespace(state_dict=lambda: self._loader_before_step)
        with replaced(self, "global_steps", step), replaced(self, "train_dataloader", loader):
            self._save_checkpoint()

    @property
    def has_learnt_since_saving(self) -> bool:
        """If so, the saved weights have given a finite gradient, and older checkpoints may go."""
        return self.progress.gradient_steps > self._gradient_steps_saved

    def delete_spare_checkpoints(self, making_room: bool = False) -> None:
        """The latest always stays. With `making_room`, the next one counts towards `max_actor_ckpt_to_keep`."""
        if not (self._may_have_spares or making_room):
            return
        self._may_have_spares = False
        if keep := self.spec.keep_best:
            self._ledger.delete(spare_steps(self._ledger, keep, conditions_of(self._stored_config)))
        for role, count in self.spec.keep_latest.items():
            self._ledger.keep_latest(role, max(1, count - making_room))

    def note_validation(self, metrics: dict[str, Any]) -> None:
        if self.config.trainer.val_only:
            return
        self._ledger.note_validation(self.global_steps, metrics, conditions_of(self._stored_config))
        if (keep := self.spec.keep_best) and keep.metric not in metrics:
            raise UserError(
                f"trainer.keep_best.metric={keep.metric} is not a validation metric of this run. "
                f"Choose from {', '.join(sorted(metrics))}."
            )


def queued(partition: str) -> dict[str, Any]:
    return dict((tq.kv_list(partition) or {}).get(partition, {}))
