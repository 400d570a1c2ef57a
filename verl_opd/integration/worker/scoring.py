"""Fills a rank's table of scores: from its local teachers, from the rows that a server has scored, and by bytes."""

from collections.abc import Mapping

from tensordict import TensorDict
from verl.utils import tensordict_utils

from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.batch_layout import TEACHER_RESPONSE, in_seat
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import served_scores
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.local_teachers import LocalTeacher
from verl_opd.objectives.needs import Input
from verl_opd.training.scores import RowId, RowScores, ScoreTable, at_tokens


class Scoring:
    def __init__(self, spec: RunSpec, local: Mapping[int, LocalTeacher], by_bytes: Mapping[int, ByteTeacher]) -> None:
        self._spec, self._local, self._by_bytes = spec, local, by_bytes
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
            keeps_states = is_trained_on and self._spec.objective.need_of(Input.TEACHER_STATES, named) is not None
            rows = [row for row in new if index.teachers[named.seat][row] == teacher]
            if teacher in self._local:
                found = self._of_local_teacher(teacher, index, rows, keeps_states)
            else:
                found = self._of_server(teacher, index, rows)
            if found and teacher in self._by_bytes:
                found = _converted(self._by_bytes[teacher], index, found, named.seat)
            for row, scores in found.items():
                self.table.add(index.row_ids[row], teacher, scores)
        self._done = present

    def _of_local_teacher(
        self, teacher: int, index: ResponseIndex, rows: list[int], keeps_states: bool
    ) -> dict[int, RowScores]:
        output = self._local[teacher].score(index.data, rows, keeps_states)
        if output.head_weight is not None:
            self.table.head_weights[teacher] = output.head_weight
        return {row: output.rows[index.row_ids[row]] for row in rows if output.rows}

    def _of_server(self, teacher: int, index: ResponseIndex, rows: list[int]) -> dict[int, RowScores]:
        arrived = zip(rows, served_scores(index.data, rows, self._spec.teachers[teacher].seat), strict=True)
        if teacher in self._by_bytes:
            return {row: RowScores(scores) for row, scores in arrived}
        live = index.split(index.columns)
        return {row: RowScores(at_tokens(scores, live[row])) for row, scores in arrived}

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
    answers, retokenized = index.split(index.at_live("responses")), index.data[in_seat(TEACHER_RESPONSE, seat)].unbind()
    return {row: teacher.converted(answers[row], retokenized[row], each.symbols) for row, each in found.items()}
