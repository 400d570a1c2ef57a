"""The order of a run's events, written once.

The host's loop calls these methods in the order in which they stand here. Where the host has work of its own at an
event, it passes that as `proceed`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Generic

from verl_opd.config.loop import LoopSpec
from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError, original_error
from verl_opd.objectives.horizons import HORIZON
from verl_opd.runs.folder import RunFolder
from verl_opd.runs.learning import RuinedWeights
from verl_opd.runs.states import RunState
from verl_opd.training.checkpoints import Checkpoints
from verl_opd.training.engines import RolloutEngines
from verl_opd.training.functions import Functions
from verl_opd.training.horizon import Horizon
from verl_opd.training.host import Batch, Host, Metrics, RowCounts
from verl_opd.training.off_policy import OF_ROLLOUTS, GivenPrompts
from verl_opd.training.prompts import PromptWindow
from verl_opd.training.records import Records
from verl_opd.training.rollout_watch import RolloutWatch
from verl_opd.training.stopping import Stopping
from verl_opd.training.teaching import Comparison
from verl_opd.training.updater import Updater

_DIVERGED = "training/weights_diverged"


class TrainingRun(Generic[Batch]):
    def __init__(self, spec: RunSpec, loop_spec: LoopSpec, host: Host[Batch]) -> None:
        self._spec, self._loop_spec, self._host, loop = spec, loop_spec, host, host.loop
        self.state = state = RunState()
        self._records = records = Records(RunFolder(spec.evaluation_folder or spec.run_folder), loop, loop_spec.quiet)
        self._checkpoints = Checkpoints(spec, loop_spec, loop, host.storage, state, records)
        self._stopping = Stopping(spec, loop_spec, loop, state.progress, self._checkpoints, records)
        self._prompts = PromptWindow(loop_spec, loop)
        self.given = GivenPrompts(spec.given, loop_spec, loop) if spec.given else None
        self.horizon = Horizon(spec.horizon, state.horizon, loop_spec, loop) if spec.horizon else None
        self._engines = RolloutEngines(loop_spec, loop, host.engines, self.given)
        self._watch = RolloutWatch(spec, loop_spec.batch_size, records.notify, records.warn)
        self.functions = Functions(state.functions, spec.seed)
        self.updater = Updater(spec, loop_spec, host, state.progress, records, self._stopping.count, self.functions)
        self._comparison: Comparison[Batch] | None = None  # while a validation lasts
        # Of the step that is learnt and not yet logged. The host has let go of its rows by then.
        self._rows = RowCounts(sampled=0, given=0)
        self._rewards: Mapping[str, list[float]] = {}

    def start(self, data_warnings: Sequence[str]) -> None:
        """The models are built, and the rollout engines have no weights yet."""
        resume = self._spec.resume
        if resume:
            self._checkpoints.resume(resume)
            self._prompts.note_restored()
        self._records.add_launch(resume.checkpoint if resume else None)
        for text in data_warnings:
            self._records.warn(text)
        self._records.show_workers_warnings()

    def fit(self, proceed: Callable[[], None]) -> None:
        """All later events happen inside `proceed`."""
        try:
            proceed()
            self._stopping.stop_if_due(has_ended=True)
            self._stopping.caution_once(has_ended=True)
        except RuinedWeights as remote:
            self._records.add_step({_DIVERGED: 1})
            raise UserError(self._stopping.ruin_message(original_error(remote))) from None
        except Exception as failure:
            self._records.show_workers_warnings()
            if not self._stopping.steps_done:
                raise
            saved = self._stopping.save_whole_step(self._stopping.steps_done, self._get_ready_to_save)
            if isinstance(failure, UserError):
                raise UserError(f"{original_error(failure)}\n{saved}") from failure
            self._records.notify(saved)
            raise
        self._delete_spares_if_sound()

    def _get_ready_to_save(self) -> None:
        # If only some ranks have failed, the others still wait for them, and a save would hang.
        self._host.ranks.require_alive()
        self._stopping.count(self._host.ranks.take_updates())  # of a batch that failed after some of them
        with suppress(Exception):  # a dead server has freed its memory
            self._engines.free_memory()

    def _delete_spares_if_sound(self) -> None:
        if self._stopping.updates.were_finite:
            self._checkpoints.delete_spares()

    def training_begins(self) -> None:
        self._stopping.training_begins()
        self._prompts.fill()

    def step_begins(self) -> None:
        self._stopping.stop_if_due()
        self._checkpoints.note_data_position()

    def step(self, metrics: Metrics, proceed: Callable[[], Batch]) -> Batch:
        """Inside `proceed`: `send_batch`, and then for each batch all from `sample` to the updater's `update`."""
        share = self.given.share if self.given else 0  # a given answer is one row, however many the others get
        episodes = round(self._loop_spec.batch_size * (share + (1 - share) * self._spec.batching.training_samples))
        with self._watch.step(episodes, metrics), self._stopping.step():
            batch = proceed()
        metrics.update(self._counts())
        self.functions.step_is_learnt(metrics)
        if self.horizon:
            metrics[HORIZON] = self.horizon.tokens
        known = {name: value for name, value in metrics.items() if not name.startswith(OF_ROLLOUTS)}
        self._records.note_learnt_step(known, self.updater.samples, self.updater.position_kl)
        if self.horizon:
            self.horizon.choose_next(metrics)
        self._delete_spares_if_sound()
        if self.given:
            self._rows = self._host.ranks.count_rows(batch)
        if not self._spec.objective.task_rewards:  # a run that trains on rewards has no row without one
            self._rewards = self._host.ranks.rewards(batch)
        return batch

    def _counts(self) -> Metrics:
        updates = self._stopping.updates
        return {
            "training/updates_not_finite": updates.not_finite,
            "training/updates_all_masked": updates.all_masked,
            "training/updates_zero_gradient": updates.zero_gradient,
            _DIVERGED: 0,
            **{f"training/{name}": count for name, count in self.state.progress.state_dict().items()},
        }

    def send_batch(self) -> None:
        self._prompts.send_batch()

    def dispatch(self, texts: Mapping[str, str]) -> list[bool]:
        """New prompts, refills and those of a resume all come here, by uid. Says whose answers are given."""
        is_given = self.given.choose(texts) if self.given else [False] * len(texts)
        if not all(is_given):
            self._engines.wake_if_resting()
        return is_given

    def dispatch_validation(self) -> None:
        self._engines.wake_if_resting()

    def sample(self, proceed: Callable[[], Batch]) -> Batch:
        """The host waits for a batch of rollouts, of training or of a validation."""
        self._records.show_activity(self._watch.activity)
        try:
            batch = proceed()
        finally:
            self._watch.look(self._host.loop)  # names the cause when no rollout came back at all
        self._watch.require_some(batch)
        if self._comparison:
            self._comparison.add(batch)
        return batch

    def waiting(self) -> None:
        self._stopping.stop_if_asked()
        self._watch.glance(self._host.loop)
        self._records.show_activity(self._watch.activity)

    def sampled(self, proceed: Callable[[], None]) -> None:
        self._engines.after_sampling(proceed)

    def rewards_failed(self, failures: Sequence[str]) -> bool:
        """In a reward model that scores the whole batch at once. Says whether their rows stay, with no reward."""
        self._watch.add_reward_failures(failures)
        return bool(self._comparison) or not self._spec.objective.uses_rewards

    def share_out(self, batch: Batch, proceed: Callable[[Batch], Batch]) -> Batch:
        """The host gives each row its rank. It then calls the `updater` for the passes and the update."""
        self._watch.require_some(batch)
        batch = proceed(batch)
        if self._spec.chosen_id_teachers:
            self._score_students_top(batch)
        self.updater.take(batch)
        return batch

    def _score_students_top(self, batch: Batch) -> None:
        def waiting() -> None:
            self._stopping.stop_if_asked()
            self._watch.glance(self._host.loop)

        self._records.show_activity("the teacher is scoring the student's top k")
        with self._host.loop.timed("teacher"):
            self._host.ranks.score_students_top(batch, waiting)
        self._watch.look(self._host.loop)

    def save(self) -> None:
        self._checkpoints.save(self._host.loop.step)

    def step_ends(self, send_weights: Callable[[], None]) -> None:
        self._engines.after_step(send_weights)

    def validate(self, proceed: Callable[[], Metrics]) -> Metrics:
        """Inside `proceed`: `dispatch_validation` and `sample`, for each batch. One that is cut short gives nothing."""
        with self._stopping.postponed():
            self._stopping.stop_if_asked()
            metrics: Metrics = {}
            episodes = self._host.loop.validation_prompts * self._spec.batching.validation_samples
            self._comparison = comparison = Comparison(self._spec, self._host.ranks, self._engines, self._records)
            try:
                with self._watch.validation(episodes, metrics):
                    metrics.update(proceed())
            finally:
                self._comparison = None
            metrics.update(comparison.metrics)
            self._records.add_step(metrics, comparison.samples)
            self._checkpoints.note_validation(metrics)
            return metrics
        return {}

    def logging(self, metrics: Metrics) -> None:
        """The host has added its own metrics of the step, and is about to log them."""
        _keep_to_real_rewards(metrics, self._rewards)
        if self.given:
            self.given.settle_metrics(metrics, self._rows)
            if notice := self.given.notice():
                self._records.notify(notice)
        self._records.add_learnt_step(metrics)


def _keep_to_real_rewards(metrics: Metrics, rewards: Mapping[str, list[float]]) -> None:
    """verl also averages the placeholders of rows that nothing has scored."""
    for prefix, values in rewards.items():
        for name in ("mean", "max", "min"):
            metrics.pop(f"{prefix}/{name}", None)
        if values:
            metrics |= {f"{prefix}/mean": fmean(values), f"{prefix}/max": max(values), f"{prefix}/min": min(values)}
