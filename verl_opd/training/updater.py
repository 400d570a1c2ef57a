"""From a batch of rollouts to an update: the teachers, the passes that it needs, and what it leaves for the records."""

from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from verl_opd.config.loop import LoopSpec
from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.objectives.needs import Input
from verl_opd.runs.folder import PositionKL, Sample
from verl_opd.runs.learning import Updates
from verl_opd.runs.states import Progress
from verl_opd.training.functions import Functions
from verl_opd.training.host import Batch, Host, Metrics, UpdateInfo
from verl_opd.training.records import Records
from verl_opd.training.teaching import score_with_teachers

_SAMPLES = 2  # of each kind of answer


class Updater(Generic[Batch]):
    def __init__(
        self,
        spec: RunSpec,
        loop_spec: LoopSpec,
        host: Host[Batch],
        progress: Progress,
        records: Records,
        count: Callable[[Updates], None],
        functions: Functions,
    ) -> None:
        self._spec, self._loop_spec, self._loop, self._ranks = spec, loop_spec, host.loop, host.ranks
        self._progress, self._records, self._count, self._functions = progress, records, count, functions
        # Of the batch that is being learnt, or the last one.
        self._is_all_given = self._rewards_are_tied = False
        self.samples: list[Sample] = []
        self.position_kl: PositionKL | None = None

    def take(self, batch: Batch) -> None:
        """Call once each row has its rank."""
        self._is_all_given = bool(self._spec.given) and not self._ranks.count_rows(batch).sampled
        if self._spec.teachers:
            with self._loop.timed("teacher"):
                score_with_teachers(self._spec, self._ranks, self._records, batch, is_trained_on=True)

    def old_log_probs(
        self, batch: Batch, by_a_pass: Callable[[Batch], Batch], from_sampler: Callable[[Batch], Batch]
    ) -> Batch:
        if self._spec.runs_old_log_prob_pass:
            if self._needs(Input.OLD_LOG_PROBS):
                batch = by_a_pass(batch)
            elif self._loop_spec.batches_per_step > 1 and self._loop.batch_in_step == 0:
                self._ranks.keep_old_policy()  # the step's later batches may have sampled rows
        return from_sampler(batch) if self._spec.bypass_mode else batch

    @property
    def needs_reference(self) -> bool:
        return self._spec.objective.need_of(Input.REFERENCE) is not None and self._needs(Input.REFERENCE)

    def _needs(self, wanted: Input) -> bool:
        """Of all that reads a given answer, only a user's function can need another pass."""
        objective = self._spec.objective
        by_registered_loss = wanted is Input.OLD_LOG_PROBS and objective.registered_loss is not None
        by_function = any(need.input is wanted for function in objective.functions for need in function.needs)
        return not self._is_all_given or by_registered_loss or by_function

    def note_advantages(self, are_all_zero: bool) -> None:
        self._rewards_are_tied = self._spec.objective.uses_rewards and not self._is_all_given and are_all_zero

    def update(self, metrics: Metrics, proceed: Callable[[UpdateInfo], Batch]) -> Batch:
        self._records.show_activity("updating the student")
        if self._spec.objective.teacher_term:
            metrics["actor/distillation/teacher_coef"] = self.info.teacher_coef
        try:
            batch = proceed(self.info)
        except UserError:  # all ranks have stopped together, perhaps after some of the batch's updates
            self._count(self._ranks.take_updates())
            raise
        updates = self._ranks.take_updates()
        # Only a function of the user's choice can make a gradient 0 while there is something to learn.
        is_a_tie = self._rewards_are_tied or not any(each.slot.takes_fields for each in self._spec.objective.functions)
        self._count(replace(updates, tied=updates.zero_gradient) if is_a_tie else updates)
        self._describe(batch, metrics)
        return batch

    @property
    def info(self) -> UpdateInfo:
        step, steps, term = self._loop.step, self._loop.scheduled_steps, self._spec.objective.teacher_term
        ends_batch = self._loop.batch_in_step == self._loop_spec.batches_per_step - 1
        coef = term.coef_at(step, steps) if term else 1.0
        return UpdateInfo(coef, (step - 1) / steps, ends_batch, self._is_all_given, step)

    def _describe(self, batch: Batch, metrics: Metrics) -> None:
        scored, tokenizer = self._ranks.learnt_rows(batch), self._ranks.tokenizer
        if not self._spec.old_policy_is_recomputed:
            metrics.update(scored.sampler_mismatch_metrics())
        metrics.update(scored.answer_metrics() | scored.metrics_by_teacher() | scored.alignment_metrics())
        self._functions.logged.add(scored.logged())
        self._progress.tokens += scored.tokens
        self.samples = [each for split in ("train", "given") for each in scored.samples(split, _SAMPLES, tokenizer)]
        self.position_kl = scored.position_kl()
