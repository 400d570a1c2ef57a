"""Passes over a model that look only at live response tokens. Each engine runs them through its `HeadAccess`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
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
from verl_opd.integration.batch import batch_layout
from verl_opd.integration.batch.batch_layout import NO_TEACHER, ResponseIndex
from verl_opd.integration.worker.byte_teachers import HeldCells
from verl_opd.integration.worker.held_states import HeldStates
from verl_opd.objectives.needs import Input

# The columns of a row's record, which the trainer turns into metrics and samples.
RECORD = ("log_probs", "disagreement", "topk_reverse_kl")
_HIDDEN = "hidden"


class TokenPass(ABC):
    reads_whole_rows = False  # of logits, which no shard of the vocabulary has
    last_layout: ResponseIndex | None = None

    def layout_of(self, data: Any) -> ResponseIndex:
        """Making one waits for the device, so the loss takes over the head's."""
        last, self.last_layout = self.last_layout, None
        return last if last and last.data is data else ResponseIndex(data)

    @abstractmethod
    def at_tokens(self, head: Head, layout: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        """Outputs [n, ...] for the n live tokens numbered `slots`, which are those that this rank holds."""

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> tuple[Tensor, dict]:
        """verl's loss function. `model_output` holds the outputs of `at_tokens`, as whole sequences."""
        return torch.zeros((), device=data["input_ids"].device), {}


class LogProbPass(TokenPass):
    """verl's old-policy and reference passes."""

    def __init__(self, spec: RunSpec, is_reference: bool, foldings: dict[int, Folding]) -> None:
        self._spec, self._foldings = spec, foldings
        self._field = batch_layout.REF_SYMBOL_LOG_PROBS if is_reference else batch_layout.OLD_SYMBOL_LOG_PROBS
        objective = spec.objective
        self._is_compared = objective.reads("ref_log_prob") if is_reference else objective.need_of(Input.OLD_LOG_PROBS)

    def at_tokens(self, head: Head, layout: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        if not self._is_compared:
            return score_policy(head, layout.at_live("responses")[slots], self._spec.sampling)
        if self._foldings:
            outputs = _by_teacher(self._spec, self._score, head, layout, slots)
        else:  # all rows are scored alike, with a teacher or without
            outputs = self._score(head, layout, slots, NO_TEACHER)
        outputs[self._field] = outputs.pop("symbol_log_probs")
        return outputs

    def _score(self, head: Head, layout: ResponseIndex, slots: Tensor, index: int) -> dict[str, Tensor]:
        spec, sampled = self._spec, layout.at_live("responses")[slots]
        if folding := self._foldings.get(index):
            return score_spelling(head, sampled, spec.sampling, folding)
        return score_student(head, sampled, spec.sampling, spec.vocabulary)


@dataclass
class TeacherOutput:
    fields: dict[str, dict[int, Tensor]] = field(default_factory=dict)  # by field and row, on the CPU
    states: HeldStates | None = None


class TeacherPass(TokenPass):
    """Takes each micro-batch's results off the device as they come. verl would return them all at the end."""

    def __init__(self, spec: RunSpec, teacher: int, keeps_states: bool) -> None:
        self._spec, self._vocabulary, self._keeps_states = spec, spec.vocabulary_of(teacher), keeps_states
        self.output = TeacherOutput()

    def at_tokens(self, head: Head, layout: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        sampled = layout.at_live("responses")[slots]
        objective = self._spec.objective
        with_entropy = objective.need_of(Input.TEACHER_ENTROPY) is not None
        scores = top_symbols(head, objective.topk, sampled, self._vocabulary, with_entropy)
        outputs = batch_layout.teacher_fields(scores)
        if self._keeps_states:
            outputs[_HIDDEN] = self._hidden_states(head)
        return outputs

    def _hidden_states(self, head: Head) -> Tensor:
        """The first call also keeps the head's whole weight."""
        layer = head.shard if isinstance(head, ShardedHead) else head
        if not isinstance(layer, LinearHead):  # the guards refuse every such head that they can see
            raise UserError(f"A teacher's head is not one plain layer. Set {LOSS}.support=teacher_topk.")
        if self.output.states is None:
            weight = layer.weight.detach()  # which FSDP frees, and Megatron offloads
            whole = head.from_all_shards(weight).flatten(0, 1) if isinstance(head, ShardedHead) else weight.clone()
            self.output.states = HeldStates(whole)
        return layer.hidden

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> tuple[Tensor, dict]:
        layout = self.layout_of(data)
        if self.output.states:
            self.output.states.add(layout, model_output.pop(_HIDDEN))
        for name, output in model_output.items():
            self.output.fields.setdefault(name, {}).update(layout.responses_by_row(output))
        model_output.clear()
        return super().__call__(model_output, data)


class ComparisonPass(TokenPass):
    """Sets the student beside its teachers, and keeps a record of each row."""

    def __init__(
        self,
        spec: RunSpec,
        teacher_states: dict[int, HeldStates] | None = None,
        choice: DivergenceChoice | TruncatedForwardKL | None = None,
        with_distribution: bool = False,
        cells: dict[int, HeldCells] | None = None,
    ) -> None:
        self.spec, self._choice, self._with_distribution = spec, choice, with_distribution
        self._teacher_states = {} if teacher_states is None else teacher_states
        self._cells, self.reads_whole_rows = cells or {}, bool(teacher_states)
        self.records: dict[int, Tensor] = {}  # [response length, RECORD]

    def at_tokens(self, head: Head, layout: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        return _by_teacher(self.spec, self._compare, head, layout, slots, self._teacher_states)

    def _compare(self, head: Head, layout: ResponseIndex, slots: Tensor, index: int) -> dict[str, Tensor]:
        spec, choice, states, sampled = self.spec, self._choice, None, layout.at_live("responses")[slots]
        if index == NO_TEACHER:
            return score_student(head, sampled, spec.sampling, spec.vocabulary)
        if spec.teachers[index].by_bytes:
            return self._cells[index].score(head, layout, slots, spec.sampling)
        if held := self._teacher_states.get(index):
            states = TeacherStates(
                held.at(layout, slots), held.head_weight, spec.vocabulary_of(index), spec.head_kernel
            )
        elif isinstance(choice, DivergenceChoice) and not len(slots):
            choice = replace(choice, support="teacher_topk")  # if no row of the batch counts, no teacher has run
        teacher = layout.teacher_scores(slots)
        return compare(head, sampled, teacher, spec.sampling, spec.vocabulary, choice, states, self._with_distribution)

    def settled(self, model_output: dict[str, Tensor], data: Any) -> ResponseIndex:
        """Completes the comparison by bytes, which needs whole answers, in `model_output` and in the layout."""
        layout = self.layout_of(data)
        for cells in self._cells.values():
            cells.compare(layout, model_output, self._choice)
        if not self._with_distribution:
            model_output.pop("student_dist", None)
        return layout

    def keep_records(self, layout: ResponseIndex, outputs: dict[str, Tensor]) -> None:
        columns = dict(outputs)
        if self.spec.teachers:
            columns["disagreement"] = outputs["symbol_log_probs"] - layout.teacher_log_probs()
        missing = torch.full_like(outputs["log_probs"], torch.nan)
        record = torch.stack([columns.get(name, missing).detach() for name in RECORD], dim=-1)
        self.records = layout.by_row(record) | self.records  # a later epoch does not replace the first

    def __call__(self, model_output: dict[str, Tensor], data: Any, dp_group: Any = None) -> tuple[Tensor, dict]:
        layout = self.settled(model_output, data)
        self.keep_records(layout, {name: layout.from_sequences(output) for name, output in model_output.items()})
        model_output.clear()
        return super().__call__(model_output, data)


def _by_teacher(
    spec: RunSpec,
    score: Callable[[Head, ResponseIndex, Tensor, int], dict[str, Tensor]],
    head: Head,
    layout: ResponseIndex,
    slots: Tensor,
    with_states: Iterable[int] = (),
) -> dict[str, Tensor]:
    """Calls `score` for the tokens of each teacher that needs a call of its own, and joins the results.

    Hidden states mean something only with their own teacher's head, and cells with its own vocabulary. All other
    teachers are alike, and go by the first of them.
    """
    alike = [index for index, teacher in enumerate(spec.teachers) if not teacher.by_bytes][:1]
    kinds = [*([*with_states] or alike), *spec.byte_teachers] or [NO_TEACHER]
    if spec.keeps_untaught_rows and not batch_layout.has_teacher(layout.data).all():
        kinds.append(NO_TEACHER)
    if len(kinds) == 1:
        return score(head, layout, slots, kinds[0])
    teacher_of_row = batch_layout.row_values(layout.data, batch_layout.TEACHER)
    kind_of_token = slots.new_tensor([its if its in kinds else kinds[0] for its in teacher_of_row])[layout.rows[slots]]
    groups = {kind: (kind_of_token == kind).nonzero()[:, 0] for kind in kinds}
    parts = [score(head.rows(at), layout, slots[at], kind) for kind, at in groups.items()]
    order = torch.cat(list(groups.values())).argsort()
    outputs = {name: like for part in parts for name, like in part.items()}
    return {name: torch.cat([_or_zeros(part, name, like) for part in parts])[order] for name, like in outputs.items()}


def _or_zeros(outputs: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    """Tokens with no teacher have only the student's own outputs, and those compared by bytes get the others later."""
    return outputs[name] if name in outputs else like.new_zeros((len(outputs["log_probs"]), *like.shape[1:]))
