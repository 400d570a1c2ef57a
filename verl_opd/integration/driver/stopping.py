"""Ends a run early, on a signal, a failure or steps that learn nothing, and saves its last whole step first."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from omegaconf import DictConfig

from verl_opd.errors import UserError, first_line, original_error
from verl_opd.integration.cluster import stop_request
from verl_opd.runs.learning import LearningWatch, RuinedWeights, Updates

_DIVERGED = "training/weights_diverged"
_SECONDS_FOR_RANKS = 30

_VerlTrainer: Any = object


class Stopping(_VerlTrainer):
    """A mixin over `RecordKeeping`, `Checkpointing` and verl's trainers, whose loop has no way out but its end."""

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._launch = config.verl_opd.launch_marker
        self._learning = LearningWatch(self.spec.max_steps_without_learning)
        self._updates = Updates()  # of the latest step
        self._steps_done: int | None = None  # None until training begins
        self._in_step = self._has_cautioned = False
        self._postponed: Exception | None = None

    def fit(self, agent_loop_manager: Any) -> None:
        try:
            super().fit(agent_loop_manager)
            self._stop_if_due(has_ended=True)
            self._caution_once(has_ended=True)
        except RuinedWeights as remote:
            self.record_step({_DIVERGED: 1}, [])
            raise UserError(self._ruin_message(original_error(remote))) from None
        except Exception as failure:
            self.show_workers_warnings()
            if not self._steps_done:
                raise
            saved = self._save_last_whole_step(self._steps_done)
            if isinstance(failure, UserError):
                raise UserError(f"{original_error(failure)}\n{saved}") from failure
            self.notify(saved)
            raise
        if self._updates.were_finite:
            self.delete_spare_checkpoints()

    def on_train_begin(self) -> None:
        self._steps_done = self.global_steps - 1
        stop_request.start_listening(self._launch)
        super().on_train_begin()

    def on_step_begin(self) -> None:
        self._stop_if_due()
        super().on_step_begin()

    def step(self, metrics: dict[str, Any], timing_raw: dict[str, float]) -> Any:
        self._in_step, self._updates = True, Updates()
        batch = super().step(metrics, timing_raw)
        self._in_step, self._steps_done = False, self.global_steps
        updates = self._updates
        self._learning.note_step(updates)
        metrics["training/updates_not_finite"] = updates.not_finite
        metrics["training/updates_all_masked"] = updates.all_masked
        metrics["training/updates_zero_gradient"] = updates.zero_gradient
        metrics[_DIVERGED] = 0
        self._caution_once()
        if updates.were_finite:
            self.delete_spare_checkpoints()
        return batch

    def _caution_once(self, has_ended: bool = False) -> None:
        if not self._has_cautioned and (caution := self._learning.caution(has_ended)):
            self._has_cautioned = True
            self.warn(caution)

    def count_updates(self, updates: Updates) -> None:
        self._updates.add(updates)
        self.progress.gradient_steps += updates.applied
        self.progress.skipped_updates += updates.skipped

    def stop_if_asked(self) -> None:
        if name := stop_request.received_signal(self._launch):
            raise UserError(f"It received {name}.")

    @contextmanager
    def postponing_a_stop(self) -> Iterator[None]:
        """verl records a step only after its validation, so a stop waits until then."""
        try:
            yield
        except UserError as error:
            if self._steps_done is None:
                raise
            self._postponed = error

    def _stop_if_due(self, has_ended: bool = False) -> None:
        if self._postponed:
            raise self._postponed
        if complaint := self._learning.complaint(has_ended, has_ever_learnt=self.progress.gradient_steps > 0):
            raise UserError(complaint)
        self.stop_if_asked()

    def _save_last_whole_step(self, step: int) -> str:
        """Says where."""
        extra = ""
        if not (self.saved and self.saved.step == step):
            try:
                # If only some ranks have failed, the others still wait for them, and a save would hang.
                ray.get(
                    [rank.__ray_ready__.remote() for rank in self.actor_rollout_wg.workers], timeout=_SECONDS_FOR_RANKS
                )
                with suppress(ray.exceptions.RayError):  # a dead server has freed its memory
                    self.free_rollout_memory()
                self.save_earlier_step(step, rewinds_data=self._in_step)
            except Exception as failure:
                return f"Step {step} could not be saved: {first_line(failure)}. {self._way_back()}"
            if self._in_step and self._updates.applied:
                extra = f", with the {self._updates.applied} update(s) that step {step + 1} had made before it failed"
        return f"Step {step} is saved in {self.saved.path}{extra}; {self._command()} resumes from it."

    def _command(self) -> str:
        mode, resume = self.config.trainer.resume_mode, self.spec.resume
        is_same = mode == "auto" or (resume and resume.checkpoint == self.saved)
        return "the same command" if is_same else "the same command with trainer.resume_mode=auto"

    def _way_back(self) -> str:
        if not self.saved:
            return "The run has no checkpoint yet."
        return f"The last checkpoint is {self.saved.path}; {self._command()} resumes from it."

    def _ruin_message(self, symptom: BaseException) -> str:
        text = f"At step {self.global_steps}, {symptom}."
        if not (self.saved or self.has_learnt_since_saving):
            return f"{text} No update has been made: check the student's files and its dtype."
        lr = self.config.actor_rollout_ref.actor.optim.lr
        text += (
            f" Training has diverged, and these weights are not saved: lower actor_rollout_ref.actor.optim.lr={lr:g}."
        )
        if self.has_learnt_since_saving:
            return f"{text}\n{self._way_back()}"
        return (
            f"{text}\n{self.saved.path} already holds them. Move it away, so that the run resumes from an earlier one."
        )
