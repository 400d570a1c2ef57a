"""The pass in which a teacher on a training engine reads the answers."""

from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.guards.findings import LOSS
from verl_opd.config.spec import RunSpec
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.protocol import Head
from verl_opd.core.heads.shards import ShardedHead
from verl_opd.core.symbols import top_symbols
from verl_opd.errors import UserError
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.batch.score_fields import as_fields
from verl_opd.integration.worker.token_passes import TokenPass
from verl_opd.objectives.needs import Input
from verl_opd.training.scores import RowId

HIDDEN = "hidden"


@dataclass
class TeacherOutput:
    """Empty on a pipeline's stages before the last."""

    rows: dict[RowId, dict[str, Tensor]] = field(default_factory=dict)  # the fields of its scores, and HIDDEN
    head_weight: Tensor | None = None  # if the hidden states are kept


def score_head(spec: RunSpec, teacher: int, head: Head, sampled: Tensor) -> dict[str, Tensor]:
    with_entropy = spec.objective.need_of(Input.TEACHER_ENTROPY, spec.teachers[teacher]) is not None
    return as_fields(top_symbols(head, spec.objective.topk, sampled, spec.vocabulary_of(teacher), with_entropy))


class TeacherPass(TokenPass):
    """Takes each micro-batch's results off the device as they come. verl would return them all at the end."""

    def __init__(self, spec: RunSpec, teacher: int, keeps_states: bool) -> None:
        self._spec, self._teacher, self._keeps_states = spec, teacher, keeps_states
        # A dedicated teacher sends nothing that follows from its hidden states.
        self._scores = not (keeps_states and spec.teachers[teacher].placement.is_dedicated)
        self.output = TeacherOutput()

    def at_tokens(self, head: Head, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        outputs = score_head(self._spec, self._teacher, head, index.at_live("responses")[slots]) if self._scores else {}
        return outputs | ({HIDDEN: self._hidden_states(head)} if self._keeps_states else {})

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
        self.output.rows |= self.index_of(data).take_rows(model_output)
        return super().__call__(model_output, data)
