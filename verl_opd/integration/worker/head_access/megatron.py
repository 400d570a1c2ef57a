"""The head of verl's Megatron engine, whose vocabulary is split over the tensor-parallel ranks."""

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor
from verl.utils import tensordict_utils

from verl_opd.config.guards.findings import LOSS
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.heads.protocol import Head
from verl_opd.core.heads.shards import ShardedHead
from verl_opd.errors import UserError
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.worker.head_access.base import HeadAccess, LivePositions, is_plain
from verl_opd.integration.worker.token_passes import TokenPass

# Leaves the model in place of its logits. It is large enough for a soft cap to change it.
_MARKER = 64.0


class MegatronHeadAccess(HeadAccess):
    """verl calls the loss function twice: on this rank's logits [b, s / cp, V / tp], then on the gathered outputs."""

    def __init__(self, engine: Any, logit_free: bool, kernel: str) -> None:
        from megatron.core.utils import unwrap_model

        first, last = (unwrap_model(engine.module[chunk]) for chunk in (0, -1))
        self._fp8_padding = first.config.fp8 in ("e4m3", "hybrid")
        self._cp_layout = engine._get_context_parallel_layout(first)
        self._kernel, self._marker_came_back = kernel, False
        self.has_head = last.post_process
        self._layer = _plain_output_layer(last) if logit_free and self.has_head else None
        self._layer_inputs: list[tuple[Tensor, Tensor]] = []
        if self._layer is not None:
            self._layer.forward = self._keep_inputs

    def set_flags(self, data: Any) -> None:
        super().set_flags(data)
        tensordict_utils.assign_non_tensor(data, distillation_use_topk=True)  # for the first of the two calls

    def loss_function(self, token_pass: TokenPass) -> Callable[..., Any]:
        def logits_processor_and_loss(
            data: Any, student_logits: Tensor | None = None, data_format: str = "thd", **loss_arguments: Any
        ) -> Any:
            if student_logits is None:
                return token_pass(data=data, **loss_arguments)
            index = ResponseIndex(data)
            slots = self._local_slots(index, data_format)
            if self._layer is None:
                return LivePositions(index, slots).run(token_pass, student_logits, lambda x: _joined(LogitsHead(x)))
            self._require_marker(student_logits, slots)
            return self._from_hidden(token_pass, index, slots)

        return logits_processor_and_loss

    def _keep_inputs(self, hidden: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        """Takes `hidden` [s, b, H]. Each rank will have a part of its gradient, so backward sums over the ranks."""
        from megatron.core import tensor_parallel

        assert self._layer is not None
        if self._layer.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden).transpose(0, 1)
        else:  # after the transpose: Megatron drops the sum of a gradient that is not contiguous
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden.transpose(0, 1))
        self._layer_inputs = [(hidden, self._layer.weight if weight is None else weight)]
        return hidden.new_full((hidden.shape[1], hidden.shape[0], 1), _MARKER), None

    def _require_marker(self, logits: Tensor, slots: Tensor) -> None:
        """Only once, since it waits for the device."""
        if self._marker_came_back or not len(live := logits[slots >= 0]):
            return
        if not (live == _MARKER).all():
            raise UserError(
                f"On Megatron this model changes its logits after the head. Set {LOSS}.logit_free=false, "
                f"and for a teacher {LOSS}.support=teacher_topk."
            )
        self._marker_came_back = True

    def _from_hidden(self, token_pass: TokenPass, index: ResponseIndex, slots: Tensor) -> dict[str, Tensor]:
        from megatron.core import tensor_parallel

        (hidden, weight), group = self._layer_inputs.pop(), _tensor_parallel_group()
        shares_tokens = token_pass.reads_whole_rows and group.size() > 1
        if shares_tokens:  # each rank then has the whole weight, and otherwise all the tokens
            weight = tensor_parallel.gather_from_sequence_parallel_region(weight)
            slots = slots.masked_fill(slots % group.size() != group.rank(), -1)

        def as_head(live: Tensor) -> Head:
            head = LinearHead(live.to(weight.dtype), weight, self._kernel)
            return head if shares_tokens else _joined(head)

        outputs = LivePositions(index, slots).run(token_pass, hidden, as_head)
        if not shares_tokens:
            return outputs
        return {name: tensor_parallel.reduce_from_tensor_model_parallel_region(part) for name, part in outputs.items()}

    def _local_slots(self, index: ResponseIndex, data_format: str) -> Tensor:
        """Sends the slots through the padding and splitting that the model's inputs went through."""
        from verl.models.mcore.util import preprocess_bshd_engine, preprocess_thd_engine

        from_one = index.as_sequences(index.slots() + 1)  # verl pads with 0
        if data_format == "thd":
            local = preprocess_thd_engine(from_one, use_fp8_padding=self._fp8_padding, cp_layout=self._cp_layout)
        else:
            width = tensordict_utils.get_non_tensor_data(index.data, "forced_max_seqlen", None)
            local = preprocess_bshd_engine(from_one, use_fp8_padding=self._fp8_padding, forced_max_seqlen=width)
        return local[0] - 1


def _plain_output_layer(model: Any) -> Any:
    """None for a model that the guards could not see through. It builds its logits, which is right for any."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    layer: Any = getattr(model, "output_layer", None)
    if is_plain(layer, ColumnParallelLinear) and not getattr(model.config, "mtp_num_layers", 0):
        return layer
    logging.getLogger(__name__).warning(
        "%s builds its logits, since its head is not one plain layer.", type(model).__name__
    )
    return None


def _tensor_parallel_group() -> Any:
    from megatron.core.parallel_state import get_tensor_model_parallel_group

    return get_tensor_model_parallel_group()


def _joined(shard: LinearHead | LogitsHead) -> Head:
    group = _tensor_parallel_group()
    return ShardedHead(shard, group) if group.size() > 1 else shard
