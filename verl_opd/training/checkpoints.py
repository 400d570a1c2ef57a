"""Resumes, saves, and deletes the checkpoints that are no longer needed."""

from functools import cached_property
from typing import Any

from verl_opd.config.changes import settings_of
from verl_opd.config.comparable_scores import conditions_of, spare_steps
from verl_opd.config.fingerprints import fingerprints_of
from verl_opd.config.loop import LoopSpec
from verl_opd.config.spec import Resume, RunSpec
from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.history import make_way
from verl_opd.runs.resume import Checkpoint, Origin
from verl_opd.runs.states import RunState
from verl_opd.secrecy import hide_secrets
from verl_opd.training.host import Loop, Metrics, Storage
from verl_opd.training.records import Records


class Checkpoints:
    def __init__(
        self, spec: RunSpec, loop_spec: LoopSpec, loop: Loop, storage: Storage, state: RunState, records: Records
    ) -> None:
        self._spec, self._loop_spec, self._loop, self._storage = spec, loop_spec, loop, storage
        self._state, self._records = state, records
        self._ledger = CheckpointLedger(spec.run_folder)
        self.latest: Checkpoint | None = None  # the last one that this launch has loaded or written
        self._gradient_steps_saved = 0
        self._may_have_spares = True
        self._position_before_step: object | None = None

    @cached_property
    def _stored_config(self) -> dict[str, Any]:
        """Made when first needed, since a model on the hub has no fingerprint until it is downloaded."""
        config = self._loop.resolved_config()
        known = {name: found for name, found in config["verl_opd"]["fingerprints"].items() if found}
        config["verl_opd"]["fingerprints"] = fingerprints_of(dict(settings_of(config))) | known
        return config

    def resume(self, resume: Resume) -> None:
        checkpoint, origin, trains = resume.checkpoint, resume.checkpoint.origin(), not self._loop_spec.val_only
        # Only now is it known which prompts pass the filter.
        data_is_new = resume.data_is_new or bool(origin and origin.prompts not in (None, self._loop.training_prompts))
        if data_is_new and self._loop.last_step <= checkpoint.step and trains:
            raise UserError(
                f"The run is at step {checkpoint.step}, and on the new data it ends at step "
                f"{self._loop.last_step}. Raise trainer.total_epochs or trainer.total_training_steps."
            )
        with_prompts = self._loop_spec.is_async and trains and not data_is_new
        self._storage.load(checkpoint.path, checkpoint.step, not data_is_new, with_prompts)
        self._state.load(checkpoint.path)
        self._note_latest(checkpoint)

    def note_data_position(self) -> None:
        if not self._loop_spec.is_async:  # those modes save the prompts in flight instead
            self._position_before_step = self._storage.data_position()

    def save(self, step: int, rewinds_data: bool = False) -> Checkpoint:
        """With `rewinds_data`, a resume repeats the prompts of the step that is under way."""
        self._records.show_activity("saving a checkpoint")
        self._records.hold_learnt_step()
        if self.has_learnt_since_saving:
            self.delete_spares(making_room=True)
        make_way(self._ledger, step)
        checkpoint = Checkpoint(self._ledger.path(step))
        self._state.save(checkpoint.path)
        Origin(hide_secrets(self._stored_config), self._loop.training_prompts).save(checkpoint.path)
        self._storage.save(step, self._position_before_step if rewinds_data else None)
        self._ledger.add(step)
        self._note_latest(checkpoint)
        return checkpoint

    def _note_latest(self, checkpoint: Checkpoint) -> None:
        self.latest, self._gradient_steps_saved = checkpoint, self._state.progress.gradient_steps
        self._may_have_spares = True

    @property
    def has_learnt_since_saving(self) -> bool:
        """If so, the saved weights have given a finite gradient, and older checkpoints may go."""
        return self._state.progress.gradient_steps > self._gradient_steps_saved

    def delete_spares(self, making_room: bool = False) -> None:
        """The latest always stays. With `making_room`, the next one counts towards `max_actor_ckpt_to_keep`."""
        if not (self._may_have_spares or making_room):
            return
        self._may_have_spares = False
        if keep := self._spec.keep_best:
            self._ledger.delete(spare_steps(self._ledger, keep, conditions_of(self._stored_config)))
        for role, count in self._spec.keep_latest.items():
            self._ledger.keep_latest(role, max(1, count - making_room))

    def note_validation(self, metrics: Metrics) -> None:
        if self._loop_spec.val_only:
            return
        self._ledger.note_validation(self._loop.step, metrics, conditions_of(self._stored_config))
        if (keep := self._spec.keep_best) and keep.metric not in metrics:
            raise UserError(
                f"trainer.keep_best.metric={keep.metric} is not a validation metric of this run. "
                f"Choose from {', '.join(sorted(metrics))}."
            )
