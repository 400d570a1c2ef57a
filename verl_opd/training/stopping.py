"""Ends a run early, on a signal, a failure or steps that learn nothing, and saves its last whole step first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from verl_opd.config.loop import LoopSpec
from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError, first_line
from verl_opd.runs.learning import LearningWatch, Updates
from verl_opd.runs.states import Progress
from verl_opd.training.checkpoints import Checkpoints
from verl_opd.training.host import Loop
from verl_opd.training.records import Records


class Stopping:
    """The host's loop has no way out but its end, so every stop is an exception."""

    def __init__(
        self,
        spec: RunSpec,
        loop_spec: LoopSpec,
        loop: Loop,
        progress: Progress,
        checkpoints: Checkpoints,
        records: Records,
    ) -> None:
        self._resumed = spec.resume and spec.resume.checkpoint
        self._loop_spec, self._loop, self._progress = loop_spec, loop, progress
        self._checkpoints, self._records = checkpoints, records
        self._learning = LearningWatch(spec.max_steps_without_learning)
        self.updates = Updates()  # of the latest step
        self.steps_done: int | None = None  # None until training begins
        self._in_step = self._has_cautioned = False
        self._postponed: UserError | None = None

    def training_begins(self) -> None:
        self.steps_done = self._loop.step - 1
        self._loop.listen_for_signals()

    @contextmanager
    def step(self) -> Iterator[None]:
        """A step that fails stays under way."""
        self._in_step, self.updates = True, Updates()
        yield
        self._in_step, self.steps_done = False, self._loop.step
        self._learning.note_step(self.updates)
        self.caution_once()

    def count(self, updates: Updates) -> None:
        self.updates.add(updates)
        self._progress.gradient_steps += updates.applied
        self._progress.skipped_updates += updates.skipped

    def caution_once(self, has_ended: bool = False) -> None:
        if not self._has_cautioned and (caution := self._learning.caution(has_ended)):
            self._has_cautioned = True
            self._records.warn(caution)

    def stop_if_asked(self) -> None:
        if name := self._loop.received_signal():
            raise UserError(f"It received {name}.")

    def stop_if_due(self, has_ended: bool = False) -> None:
        if self._postponed:
            raise self._postponed
        if complaint := self._learning.complaint(has_ended, has_ever_learnt=self._progress.gradient_steps > 0):
            raise UserError(complaint)
        self.stop_if_asked()

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """verl records a step only after its validation, so a stop waits until then."""
        try:
            yield
        except UserError as error:
            if self.steps_done is None:
                raise
            self._postponed = error

    def save_whole_step(self, step: int, get_ready: Callable[[], None]) -> str:
        """Says where, or why not."""
        saved, extra = self._checkpoints.latest, ""
        if not (saved and saved.step == step):
            try:
                get_ready()
                saved = self._checkpoints.save(step, rewinds_data=self._in_step)
            except Exception as failure:
                return f"Step {step} could not be saved: {first_line(failure)}. {self._way_back()}"
            if self._in_step and self.updates.applied:
                extra = f", with the {self.updates.applied} update(s) that step {step + 1} had made before it failed"
        return f"Step {step} is saved in {saved.path}{extra}; {self._command()} resumes from it."

    def _command(self) -> str:
        is_same = self._loop_spec.resumes_by_itself or self._resumed == self._checkpoints.latest
        return "the same command" if is_same else "the same command with trainer.resume_mode=auto"

    def _way_back(self) -> str:
        if not (saved := self._checkpoints.latest):
            return "The run has no checkpoint yet."
        return f"The last checkpoint is {saved.path}; {self._command()} resumes from it."

    def ruin_message(self, symptom: BaseException) -> str:
        text = f"At step {self._loop.step}, {symptom}."
        diverged = (
            f"{text} Training has diverged, and these weights are not saved: "
            f"lower actor_rollout_ref.actor.optim.lr={self._loop_spec.learning_rate:g}."
        )
        if self._checkpoints.has_learnt_since_saving:
            return f"{diverged}\n{self._way_back()}"
        if saved := self._checkpoints.latest:
            remedy = "Move it away, so that the run resumes from an earlier one."
            return f"{diverged}\n{saved.path} already holds them. {remedy}"
        return f"{text} No update has been made: check the student's files and its dtype."
