"""Passes over a model that look only at live response tokens. Each engine runs them through its `HeadAccess`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.spec import RunSpec
from verl_opd.core.cells import Folding, score_spelling
from verl_opd.core.comparison import (
    DivergenceChoice,
    TeacherStates,
    TruncatedForwardKL,
    compare,
    score_policy,
    score_student,
)
from verl_opd.core.heads.protocol import Head
from verl_opd.core.symbols import top_symbols
from verl_opd.integration.batch.batch_layout import (
    NO_TEACHER,
    OLD_ENTROPY,
    OLD_SYMBOL_LOG_PROBS,
    REF_SYMBOL_LOG_PROBS,
    all_in_seat,
    in_seat,
)
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import STUDENTS_TOP
from verl_opd.integration.worker.batch_scores import BatchScores
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.report import RECORD, SEAT_RECORD
from verl_opd.integration.worker.seats import Seats
from verl_opd.objectives.needs import Input
from verl_opd.training.scores import RowId, ScoreTable

_OF_THE_POLICY = ("log_probs", "entropy")  # the same beside every teacher
Choice = DivergenceChoice | TruncatedForwardKL | None


class TokenPass(ABC):
    last_index: ResponseIndex | None = None

    @property
    def reads_whole_rows(self) -> bool:
        """Of logits, which no shard of the vocabulary has."""
        return False

    def index_of(self, data: TensorDict) -> ResponseIndex:
        """Making one waits for the device, so the loss takes over the head's."""
        last, self.last_index = self.last_index, None
        return last if last and last.data is data else ResponseIndex(data)

    @abstractmethod
    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        """Outputs [n, ...] for the n live tokens numbered `slots`, which are those that this rank holds."""

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        """verl's loss function. `model_output` holds the outputs of `at_tokens`, as whole sequences."""
        return torch.zeros((), device=data["input_ids"].device), {}


class LogProbPass(TokenPass):
    """verl's old-policy and reference passes."""

    def __init__(self, spec: RunSpec, is_reference: bool, foldings: dict[int, Folding]) -> None:
        self._spec, self._foldings = spec, foldings
        self._field = REF_SYMBOL_LOG_PROBS if is_reference else OLD_SYMBOL_LOG_PROBS
        objective = spec.objective
        self._is_compared = objective.reads("ref_log_prob") if is_reference else objective.need_of(Input.OLD_LOG_PROBS)
        self._keeps_entropy = not is_reference and any(each.reads("entropy") for each in objective.batch_functions)
        self._seats = spec.seats[:1] if is_reference else spec.seats

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        if not self._is_compared:
            return score_policy(head, index.at_live("responses")[slots], self._spec.sampling)
        outputs: dict[str, Tensor] = {}
        if self._foldings:
            for seat in self._seats:
                outputs |= _by_teacher(self._spec, seat, partial(self._score, index), self._kind_of, head, index, slots)
        else:  # all rows are scored alike, with a teacher or without
            outputs = self._score(index, head, slots, NO_TEACHER)
        outputs = {name.replace("symbol_log_probs", self._field): values for name, values in outputs.items()}
        return outputs | ({OLD_ENTROPY: outputs["entropy"]} if self._keeps_entropy else {})

    def _kind_of(self, teacher: int) -> Hashable:
        return teacher if teacher in self._foldings else None

    def _score(self, index: ResponseIndex, head: Head, slots: Tensor, teacher: int) -> dict[str, Tensor]:
        spec, sampled = self._spec, index.at_live("responses")[slots]
        if folding := self._foldings.get(teacher):
            return score_spelling(head, sampled, spec.sampling, folding)
        return score_student(head, sampled, spec.sampling, spec.vocabulary)


class StudentsTopPass(TokenPass):
    """Finds the symbols that teachers on servers are then asked for."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self.rows: dict[RowId, dict[str, Tensor]] = {}

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        top = top_symbols(head, self._spec.objective.topk, index.at_live("responses")[slots], self._spec.vocabulary)
        return {STUDENTS_TOP: top.ids.int()}

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        self.rows |= self.index_of(data).take_rows(model_output)
        return super().__call__(model_output, data)


class ComparisonPass(TokenPass):
    """Sets the student beside its teachers, and keeps a record of each row."""

    def __init__(
        self,
        spec: RunSpec,
        table: ScoreTable,
        by_bytes: Mapping[int, ByteTeacher],
        choices: Mapping[int, Choice] | None = None,
        with_distribution: bool = False,
    ) -> None:
        self.spec, self.table, self._by_bytes = spec, table, by_bytes
        self._choices, self._with_distribution = choices or {}, with_distribution
        self._last_scores: list[BatchScores] = []
        self.records: dict[RowId, Tensor] = {}
        self.last_log_probs: dict[RowId, Tensor] = {}

    @property
    def reads_whole_rows(self) -> bool:
        return bool(self.table.head_weights)

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        self._last_scores = self._scores_of(index)
        outputs: dict[str, Tensor] = {}
        for scores in self._last_scores:
            score = partial(self._compare, scores)
            outputs |= _by_teacher(self.spec, scores.seat, score, self._kind_of, head, index, slots)
        return outputs

    def _scores_of(self, index: ResponseIndex) -> list[BatchScores]:
        return [BatchScores(self.table, index, self.spec.objective.topk, seat) for seat in self.spec.seats]

    def _kind_of(self, teacher: int) -> Hashable:
        """Hidden states mean something only with their own teacher's head, and cells with its own vocabulary."""
        is_unlike_others = teacher in self._by_bytes or teacher in self.table.head_weights
        return teacher if is_unlike_others else (self._choices.get(teacher), teacher in self.spec.chosen_id_teachers)

    def _compare(self, scores: BatchScores, head: Head, slots: Tensor, teacher: int) -> dict[str, Tensor]:
        spec, states, chosen, sampled = self.spec, None, None, scores.index.at_live("responses")[slots]
        choice = self._choices.get(teacher)
        if teacher == NO_TEACHER:
            return score_student(head, sampled, spec.sampling, spec.vocabulary)
        if spec.teachers[teacher].by_bytes:
            return self._by_bytes[teacher].score_student(head, scores, slots, spec.sampling)
        if (weight := self.table.head_weights.get(teacher)) is not None:
            hidden = scores.hidden_states(teacher, slots)
            states = TeacherStates(hidden, weight, spec.vocabulary_of(teacher), spec.head_kernel)
        elif choice and teacher in spec.chosen_id_teachers:
            chosen = scores.chosen_at(slots)
        elif isinstance(choice, DivergenceChoice) and not len(slots):
            choice = replace(choice, support="teacher_topk")  # if no row of the batch counts, no teacher has run
        views = spec.sampling, spec.vocabulary
        return compare(head, sampled, scores.at(slots), *views, choice, states, self._with_distribution, chosen)

    def settled(self, model_output: dict[str, Tensor], data: TensorDict) -> list[BatchScores]:
        """Completes the comparison by bytes, which needs whole answers, in `model_output` and in each seat's scores."""
        index, scores, self._last_scores = self.index_of(data), self._last_scores, []
        if not scores or scores[0].index is not index:
            scores = self._scores_of(index)
        for number, teacher in self._by_bytes.items():
            teacher.compare(scores[self.spec.teachers[number].seat], model_output, self._choices.get(number))
        if not self._with_distribution:
            self.drop_distributions(model_output)
        return scores

    def drop_distributions(self, model_output: dict[str, Tensor]) -> None:
        for seat in self.spec.seats:
            model_output.pop(in_seat("student_dist", seat), None)

    def keep_records(self, seats: Seats) -> None:
        columns = [seats[0].output("log_probs")]
        if self.spec.teachers:
            of_seats = [(-seat.log_ratio, seat.output("topk_reverse_kl")) for seat in seats]
            columns += [seats.weighted_mean(values) for values in zip(*of_seats, strict=True)]
            columns += [values for of_seat in of_seats for values in of_seat] if len(of_seats) > 1 else []
        else:
            columns += [torch.full_like(columns[0], torch.nan)] * len(SEAT_RECORD)
        records = torch.stack(columns, dim=-1).detach().cpu()
        for row, record in seats.index.by_row_id(records).items():
            # A view would be pickled with all the other rows.
            if row in self.records:  # a later epoch
                self.last_log_probs[row] = record[:, RECORD.index("log_probs")].clone()
            else:
                self.records[row] = record.clone()

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        scores = self.settled(model_output, data)
        outputs = {name: scores[0].index.live_outputs(output) for name, output in model_output.items()}
        self.keep_records(Seats(self.spec, scores, outputs))
        model_output.clear()
        return super().__call__(model_output, data)


def _by_teacher(
    spec: RunSpec,
    seat: int,
    score: Callable[[Head, Tensor, int], dict[str, Tensor]],
    kind_of: Callable[[int], Hashable],
    head: Head,
    index: ResponseIndex,
    slots: Tensor,
) -> dict[str, Tensor]:
    """One seat's outputs. Calls `score` once for the tokens of each kind of teacher, under the first of that kind."""
    firsts: dict[Hashable, int] = {}
    first_of = {teacher: firsts.setdefault(kind_of(teacher), teacher) for teacher in spec.seated(seat)}
    of_rows = [first_of.get(teacher, NO_TEACHER) for teacher in index.teachers[seat]]
    live = (first for first, count in zip(of_rows, index.counts, strict=True) if count)
    called = list(dict.fromkeys([*firsts.values(), *live])) or [NO_TEACHER]
    if len(called) == 1:
        outputs = score(head, slots, called[0])
    else:
        of_tokens = slots.new_tensor(of_rows)[index.rows[slots]]
        groups = {first: (of_tokens == first).nonzero()[:, 0] for first in called}
        # Only the first seat gives the student's own outputs, which the rows without a teacher need too.
        parts = [
            {} if seat and first == NO_TEACHER else score(head.rows(at), slots[at], first)
            for first, at in groups.items()
        ]
        outputs = _joined(parts, list(groups.values()))
    return all_in_seat({name: each for name, each in outputs.items() if not (seat and name in _OF_THE_POLICY)}, seat)


def _joined(parts: list[dict[str, Tensor]], places: list[Tensor]) -> dict[str, Tensor]:
    """With 0 for what a part lacks: it has no teacher or no divergence, or is compared by bytes and gets it later."""
    order, likes = torch.cat(places).argsort(), {name: like for part in parts for name, like in part.items()}

    def column(name: str, like: Tensor) -> Tensor:
        pairs = zip(parts, places, strict=True)
        return torch.cat(
            [part[name] if name in part else like.new_zeros((len(at), *like.shape[1:])) for part, at in pairs]
        )

    return {name: column(name, like)[order] for name, like in likes.items()}
