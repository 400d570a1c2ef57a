"""Has the teachers score a batch, and compares the student with them on a validation's batches."""

from typing import Generic

from verl_opd.config.lookups import TEACHER_KL_METRIC
from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.runs.folder import Sample
from verl_opd.training.engines import RolloutEngines
from verl_opd.training.host import Batch, Metrics, Ranks
from verl_opd.training.records import Records

_VALIDATION_SAMPLES = 4


def score_with_teachers(
    spec: RunSpec, ranks: Ranks[Batch], records: Records, batch: Batch, is_trained_on: bool
) -> None:
    records.show_activity("the teacher is scoring")
    for index, symptom in ranks.score(batch, is_trained_on).items():
        teacher = spec.teachers[index]
        raise UserError(
            f"The output of the teacher {teacher.name} ({teacher.url or teacher.model_path}) is {symptom}. "
            "Its weights are lost or broken: check its files, or restart its server."
        )


class Comparison(Generic[Batch]):
    """Of one validation. It keeps only sums, since a validation may have many batches."""

    def __init__(self, spec: RunSpec, ranks: Ranks[Batch], engines: RolloutEngines, records: Records) -> None:
        self._spec, self._ranks, self._engines, self._records = spec, ranks, engines, records
        self._batches, self._tokens, self._total_kl = 0, 0, 0.0
        self.samples: list[Sample] = []  # of the first batch

    def add(self, batch: Batch) -> None:
        if not self._spec.teachers:
            self._note(batch)
            return
        with self._ranks.filled_up(batch) as whole:
            with self._engines.devices_for_training():
                score_with_teachers(self._spec, self._ranks, self._records, whole, is_trained_on=False)
                self._ranks.compare(whole)
            self._note(whole)

    def _note(self, batch: Batch) -> None:
        scored = self._ranks.compared_rows(batch)
        if self._spec.teachers:
            self._tokens += scored.taught_tokens
            self._total_kl += scored.total_teacher_kl()
        if not self._batches:
            self.samples = scored.samples("val", _VALIDATION_SAMPLES, self._ranks.tokenizer)
        self._batches += 1

    @property
    def metrics(self) -> Metrics:
        return {TEACHER_KL_METRIC: self._total_kl / self._tokens} if self._tokens else {}
