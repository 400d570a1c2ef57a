"""The fields that the functions of the whole batch read, on one rank's rows before their first update."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from verl_opd.config.passes import field_needing_a_pass
from verl_opd.config.spec import RunSpec
from verl_opd.integration.batch.batch_layout import OLD_ENTROPY, OLD_SYMBOL_LOG_PROBS, in_seat
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.worker.batch_scores import BatchScores
from verl_opd.integration.worker.micro_batch import MicroBatch
from verl_opd.integration.worker.objective_pass import ObjectivePass
from verl_opd.integration.worker.token_fields import TokenFields
from verl_opd.integration.worker.token_passes import Choice
from verl_opd.objectives.fields import Extent, zero_outside
from verl_opd.training.scores import RowId


class FieldsPass(ObjectivePass):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows: dict[RowId, dict[str, Tensor]] = {}  # at the live tokens, on the host

    def _choices_of(self, spec: RunSpec) -> dict[int, Choice]:
        is_read = any(function.reads("divergence") for function in spec.objective.batch_functions)
        return super()._choices_of(spec) if is_read else {}

    def needs_the_student(self, data: TensorDict) -> bool:
        spec = self.spec
        return field_needing_a_pass(spec.objective, bool(spec.byte_teachers), OLD_SYMBOL_LOG_PROBS in data) is not None

    def take_from_earlier_passes(self, data: TensorDict) -> None:
        """All rows at once, and so without the teachers' top k."""
        index, table = ResponseIndex(data), self.table.without_top_k()
        stored = {in_seat("symbol_log_probs", seat): OLD_SYMBOL_LOG_PROBS for seat in self.spec.seats}
        outputs = {name: data[field] for name, field in (stored | {"entropy": OLD_ENTROPY}).items() if field in data}
        self._keep(outputs, [BatchScores(table, index, 0, seat) for seat in self.spec.seats])

    def __call__(self, model_output: dict[str, Tensor], data: TensorDict, dp_group: Any = None) -> tuple[Tensor, dict]:
        self._keep(model_output, self.settled(model_output, data))
        model_output.clear()
        return torch.zeros((), device=data["input_ids"].device), {}

    def _keep(self, model_output: dict[str, Tensor], scores: list[BatchScores]) -> None:
        batch = MicroBatch(self.spec, self.actor_config, model_output, scores, is_learnt=False)
        fields = TokenFields(self, batch, model_output)
        named = {name: field for each in self.spec.objective.batch_functions for name, field in each.fields.items()}
        of_tokens = {name: field for name, field in named.items() if field.extent is Extent.TOKEN and name != "mask"}
        values = {name: zero_outside(batch.mask, fields.of(field)) for name, field in of_tokens.items()}
        for name, each in (values | {"mask": batch.mask}).items():
            for row, part in batch.index.by_row_id(each.detach().cpu()).items():
                self.rows.setdefault(row, {})[name] = part.clone()  # a view would be pickled with all the other rows
