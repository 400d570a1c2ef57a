"""Fills a rank's table of scores: from its teachers' engines, from the rows that a server has scored, and by bytes."""

from collections.abc import Mapping

from tensordict import TensorDict
from verl.utils import tensordict_utils

from verl_opd.config.spec import RunSpec
from verl_opd.core.symbols import at_tokens
from verl_opd.integration.batch.batch_layout import TEACHER_RESPONSE, in_seat
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import chosen_scores, from_fields, served_scores
from verl_opd.integration.batch.teacher_batch import compared_tokens, spans_of
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.local_teachers import LocalTeacher
from verl_opd.integration.worker.parcels import Deliveries
from verl_opd.integration.worker.teacher_pass import HIDDEN, TeacherOutput
from verl_opd.training.scores import RowId, RowScores, ScoreTable


class Scoring:
    def __init__(
        self,
        spec: RunSpec,
        local: Mapping[int, LocalTeacher],
        deliveries: Deliveries,
        by_bytes: Mapping[int, ByteTeacher],
    ) -> None:
        self._spec, self._local, self._deliveries, self._by_bytes = spec, local, deliveries, by_bytes
        self.table = ScoreTable()
        self._done: set[RowId] = set()  # of a pipeline's stages, only the last has their entries

    def cover(self, data: TensorDict, is_trained_on: bool) -> None:
        """Leaves the table with the scores of just these rows. Every rank must call it.

        Scores can be gigabytes, so they stay on their rank. A row that has moved to another rank is scored again there.
        """
        if not self._spec.teachers:
            return
        tensordict_utils.maybe_fix_3d_position_ids(data)
        index = ResponseIndex(data)
        self.table.keep_only(present := set(index.row_ids))
        new = [row for row, row_id in enumerate(index.row_ids) if index.counts[row] and row_id not in self._done]
        for teacher, named in enumerate(self._spec.teachers):
            rows = [row for row in new if index.teachers[named.seat][row] == teacher]
            if named.placement.is_dedicated:
                found = self._of_engine(teacher, index, rows, self._deliveries.open(teacher, index, rows))
            elif teacher in self._local:
                keeps_states = is_trained_on and self._spec.objective.reads_states_of(named)
                found = self._of_engine(teacher, index, rows, self._local[teacher].score(data, rows, keeps_states))
            else:
                found = self._of_server(teacher, index, rows, is_trained_on)
            if found and teacher in self._by_bytes:
                found = _converted(self._by_bytes[teacher], index, found, named.seat)
            for row, scores in found.items():
                self.table.add(index.row_ids[row], teacher, scores)
        self._done = present

    def _of_engine(
        self, teacher: int, index: ResponseIndex, rows: list[int], output: TeacherOutput
    ) -> dict[int, RowScores]:
        if output.head_weight is not None:
            self.table.head_weights[teacher] = output.head_weight
        found = {row: output.rows[index.row_ids[row]] for row in rows if output.rows}
        return {row: RowScores(from_fields(values), hidden=values.get(HIDDEN)) for row, values in found.items()}

    def _of_server(
        self, teacher: int, index: ResponseIndex, rows: list[int], is_trained_on: bool
    ) -> dict[int, RowScores]:
        seat = self._spec.teachers[teacher].seat
        compared = compared_tokens(index.data, seat) if teacher in self._by_bytes else index.split(index.columns)
        is_asked = is_trained_on and teacher in self._spec.chosen_id_teachers
        chosen = chosen_scores(index.data, rows, seat) if is_asked else [None] * len(rows)
        arrived = zip(rows, served_scores(index.data, rows, seat), chosen, strict=True)
        return {row: RowScores(at_tokens(scores, compared[row]), chosen=each) for row, scores, each in arrived}

    def broken_teachers(self) -> dict[int, str]:
        """The symptom of each."""
        sizes = [self._spec.vocabulary_of(teacher).size for teacher in range(len(self._spec.teachers))]
        return {teacher: found for _, teacher, scores in self.table if (found := scores.symptom(sizes[teacher]))}

    def clear(self) -> None:
        self.table.clear()
        self._done = set()


def _converted(
    teacher: ByteTeacher, index: ResponseIndex, found: dict[int, RowScores], seat: int
) -> dict[int, RowScores]:
    answers, read = index.split(index.at_live("responses")), index.data[in_seat(TEACHER_RESPONSE, seat)].unbind()
    spans = spans_of(index.data, seat)
    return {row: teacher.converted(answers[row], read[row], spans[row], each.symbols) for row, each in found.items()}
