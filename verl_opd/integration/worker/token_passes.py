"""Passes over a model that look only at live response tokens. Each engine runs them through its `HeadAccess`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.guards.findings import LOSS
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
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import Head
from verl_opd.core.heads.shards import ShardedHead
from verl_opd.core.symbols import top_symbols
from verl_opd.errors import UserError
from verl_opd.integration.batch.batch_layout import NO_TEACHER, OLD_SYMBOL_LOG_PROBS, REF_SYMBOL_LOG_PROBS
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import as_fields, from_fields
from verl_opd.integration.worker.batch_scores import BatchScores
from verl_opd.integration.worker.byte_teachers import ByteTeacher
from verl_opd.integration.worker.report import RECORD
from verl_opd.objectives.needs import Input
from verl_opd.training.scores import RowId, RowScores, ScoreTable

_HIDDEN = "hidden"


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

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        if not self._is_compared:
            return score_policy(head, index.at_live("responses")[slots], self._spec.sampling)
        if self._foldings:
            outputs = _by_teacher(self._spec, partial(self._score, index), head, index, slots)
        else:  # all rows are scored alike, with a teacher or without
            outputs = self._score(index, head, slots, NO_TEACHER)
        outputs[self._field] = outputs.pop("symbol_log_probs")
        return outputs

    def _score(self, index: ResponseIndex, head: Head, slots: Tensor, teacher: int) -> dict[str, Tensor]:
        spec, sampled = self._spec, index.at_live("responses")[slots]
        if folding := self._foldings.get(teacher):
            return score_spelling(head, sampled, spec.sampling, folding)
        return score_student(head, sampled, spec.sampling, spec.vocabulary)


@dataclass
class TeacherOutput:
    """Empty on a pipeline's stages before the last."""

    rows: dict[RowId, RowScores] = field(default_factory=dict)
    head_weight: Tensor | None = None  # if the hidden states are kept


class TeacherPass(TokenPass):
    """Takes each micro-batch's results off the device as they come. verl would return them all at the end."""

    def __init__(self, spec: RunSpec, teacher: int, keeps_states: bool) -> None:
        self._spec, self._vocabulary, self._keeps_states = spec, spec.vocabulary_of(teacher), keeps_states
        self.output = TeacherOutput()

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        sampled = index.at_live("responses")[slots]
        objective = self._spec.objective
        with_entropy = objective.need_of(Input.TEACHER_ENTROPY) is not None
        scores = top_symbols(head, objective.topk, sampled, self._vocabulary, with_entropy)
        outputs = as_fields(scores)
        if self._keeps_states:
            outputs[_HIDDEN] = self._hidden_states(head)
        return outputs

    def _hidden_states(self, head: Head) -> Tensor:
        """The first call also keeps the head's whole weight."""
        layer = head.shard if isinstance(head, ShardedHead) else head
        if not isinstance(layer, LinearHead):  # the guards refuse every such head that they can see
            raise UserError(f"A teacher's head is not one plain layer. Set {LOSS}.support=teacher_topk.")
        if self.output.head_weight is None:
            weight = layer.weight.detach()  # which FSDP frees, and Megatron offloads
            whole = head.from_all_shards(weight).flatten(0, 1) if isinstance(head, ShardedHead) else weight.clone()
            self.output.head_weight = whole
        return layer.hidden

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        index = self.index_of(data)
        columns = {name: index.split(index.live_outputs(output).cpu()) for name, output in model_output.items()}
        for row, row_id in enumerate(index.row_ids):
            if index.counts[row]:
                values = {name: column[row] for name, column in columns.items()}
                self.output.rows[row_id] = RowScores(from_fields(values), hidden=values.get(_HIDDEN))
        model_output.clear()
        return super().__call__(model_output, data)


class ComparisonPass(TokenPass):
    """Sets the student beside its teachers, and keeps a record of each row."""

    def __init__(
        self,
        spec: RunSpec,
        table: ScoreTable,
        by_bytes: Mapping[int, ByteTeacher],
        choice: DivergenceChoice | TruncatedForwardKL | None = None,
        with_distribution: bool = False,
    ) -> None:
        self.spec, self.table, self._by_bytes = spec, table, by_bytes
        self._choice, self._with_distribution = choice, with_distribution
        self._last_scores: BatchScores | None = None
        self.records: dict[RowId, Tensor] = {}
        self.last_log_probs: dict[RowId, Tensor] = {}

    @property
    def reads_whole_rows(self) -> bool:
        return bool(self.table.head_weights)

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        self._last_scores = scores = BatchScores(self.table, index, self.spec.objective.topk)
        with_states = sorted(self.table.head_weights)
        return _by_teacher(self.spec, partial(self._compare, scores), head, index, slots, with_states)

    def _compare(self, scores: BatchScores, head: Head, slots: Tensor, teacher: int) -> dict[str, Tensor]:
        spec, choice, states, sampled = self.spec, self._choice, None, scores.index.at_live("responses")[slots]
        if teacher == NO_TEACHER:
            return score_student(head, sampled, spec.sampling, spec.vocabulary)
        if spec.teachers[teacher].by_bytes:
            return self._by_bytes[teacher].score_student(head, scores, slots, spec.sampling)
        if (weight := self.table.head_weights.get(teacher)) is not None:
            hidden = scores.hidden_states(teacher, slots)
            states = TeacherStates(hidden, weight, spec.vocabulary_of(teacher), spec.head_kernel)
        elif isinstance(choice, DivergenceChoice) and not len(slots):
            choice = replace(choice, support="teacher_topk")  # if no row of the batch counts, no teacher has run
        symbols = scores.at(slots)
        return compare(head, sampled, symbols, spec.sampling, spec.vocabulary, choice, states, self._with_distribution)

    def settled(self, model_output: dict[str, Tensor], data: TensorDict) -> BatchScores:
        """Completes the comparison by bytes, which needs whole answers, in `model_output` and in the scores."""
        index, scores, self._last_scores = self.index_of(data), self._last_scores, None
        if scores is None or scores.index is not index:
            scores = BatchScores(self.table, index, self.spec.objective.topk)
        for teacher in self._by_bytes.values():
            teacher.compare(scores, model_output, self._choice)
        if not self._with_distribution:
            model_output.pop("student_dist", None)
        return scores

    def keep_records(self, scores: BatchScores, outputs: dict[str, Tensor]) -> None:
        """`outputs` are at the live tokens."""
        columns = dict(outputs)
        if self.spec.teachers:
            columns["disagreement"] = outputs["symbol_log_probs"] - scores.log_probs()
        missing = torch.full_like(outputs["log_probs"], torch.nan)
        records = torch.stack([columns.get(name, missing).detach() for name in RECORD], dim=-1).cpu()
        for row, record in scores.index.by_row_id(records).items():
            # A view would be pickled with all the other rows.
            if row in self.records:  # a later epoch
                self.last_log_probs[row] = record[:, RECORD.index("log_probs")].clone()
            else:
                self.records[row] = record.clone()

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        scores = self.settled(model_output, data)
        self.keep_records(scores, {name: scores.index.live_outputs(output) for name, output in model_output.items()})
        model_output.clear()
        return super().__call__(model_output, data)


def _by_teacher(
    spec: RunSpec,
    score: Callable[[Head, Tensor, int], dict[str, Tensor]],
    head: Head,
    index: ResponseIndex,
    slots: Tensor,
    with_states: Iterable[int] = (),
) -> dict[str, Tensor]:
    """Calls `score` for the tokens of each teacher that needs a call of its own, and joins the results.

    Hidden states mean something only with their own teacher's head, and cells with its own vocabulary. All other
    teachers are alike, and go by the first of them.
    """
    alike = [number for number, teacher in enumerate(spec.teachers) if not teacher.by_bytes][:1]
    kinds = [*([*with_states] or alike), *spec.byte_teachers] or [NO_TEACHER]
    if spec.keeps_untaught_rows and NO_TEACHER in index.teachers:
        kinds.append(NO_TEACHER)
    if len(kinds) == 1:
        return score(head, slots, kinds[0])
    kind_of_row = slots.new_tensor([teacher if teacher in kinds else kinds[0] for teacher in index.teachers])
    kind_of_token = kind_of_row[index.rows[slots]]
    groups = {kind: (kind_of_token == kind).nonzero()[:, 0] for kind in kinds}
    parts = [score(head.rows(at), slots[at], kind) for kind, at in groups.items()]
    order = torch.cat(list(groups.values())).argsort()
    outputs = {name: like for part in parts for name, like in part.items()}
    return {name: torch.cat([_or_zeros(part, name, like) for part in parts])[order] for name, like in outputs.items()}


def _or_zeros(outputs: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    """Tokens with no teacher have only the student's own outputs, and those compared by bytes get the others later."""
    return outputs[name] if name in outputs else like.new_zeros((len(outputs["log_probs"]), *like.shape[1:]))
