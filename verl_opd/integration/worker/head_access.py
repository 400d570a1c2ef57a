"""Runs a `TokenPass` inside one of verl's engines, which differ in where the head is and how tokens are spread."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.ulysses import slice_input_tensor

from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.core.heads.protocol import Head
from verl_opd.integration.batch_layout import ResponseLayout
from verl_opd.integration.worker.padded_batches import LAYOUT
from verl_opd.integration.worker.token_passes import TokenPass


class HeadAccess(ABC):
    @abstractmethod
    def loss_function(self, token_pass: TokenPass) -> Callable[..., Any]:
        """What the engine takes as its loss function."""

    def set_flags(self, data: Any) -> None:
        """Turns off verl's own work on the logits. The pass applies the temperature itself, in fp32."""
        flags = {"temperature": 1.0, "calculate_entropy": False, "distillation_only": True, "compute_loss": True}
        tensordict_utils.assign_non_tensor(data, **flags, distillation_use_topk=isinstance(self, MegatronHeadAccess))


def head_access_for(engine: Any, logit_free: bool, layout: str | None = None) -> HeadAccess:
    if engine.engine_config.strategy == "megatron":
        return MegatronHeadAccess(engine)
    return FsdpHeadAccess(engine, logit_free, layout)


def _at_live_positions(
    token_pass: TokenPass, layout: ResponseLayout, slots: Tensor, values: Tensor, as_head: Callable[[Tensor], Head]
) -> dict[str, Tensor]:
    """Runs the pass on the live rows of `values` [b, s, width]. The outputs, [b, s, ...], are 0 elsewhere."""
    live = (slots >= 0).nonzero(as_tuple=True)
    # The engines run the loss under autocast, which would lower some of the maths to bf16.
    with torch.autocast(values.device.type, enabled=False):
        outputs = token_pass.at_tokens(as_head(values[live]), layout, slots[live])
    return {
        name: output.new_zeros((*slots.shape, *output.shape[1:])).index_put(live, output)
        for name, output in outputs.items()
    }


class FsdpHeadAccess(HeadAccess):
    """Replaces methods on the engine instance: verl's hook for losses gets logits that are already built."""

    def __init__(self, engine: Any, logit_free: bool, layout: str | None) -> None:
        self._engine, self._sample_layout = engine, layout
        self._logit_free = logit_free
        self._prepare_inputs = engine.prepare_model_inputs
        engine.prepare_model_inputs = self._inputs
        engine.prepare_model_outputs = self._outputs
        if logit_free:
            # Only inside the head's own forward is its weight whole, tied or not.
            head = engine.module.get_output_embeddings()
            self._head = getattr(head, "_fsdp_wrapped_module", head)
            if not isinstance(self._head, torch.nn.Linear) or self._head.bias is not None:
                raise TypeError(
                    f"The head is a {type(self._head).__name__}, not a plain linear layer. "
                    "Set distillation.distillation_loss.logit_free=false."
                )
            self._head.forward = self._from_hidden

    def set_flags(self, data: Any) -> None:
        super().set_flags(data)
        tensordict_utils.assign_non_tensor(data, **{LAYOUT: self._sample_layout})

    def loss_function(self, token_pass: TokenPass) -> Callable[..., Any]:
        self._pass = token_pass
        return token_pass

    def _inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = self._prepare_inputs(micro_batch=micro_batch)
        self._layout = ResponseLayout(micro_batch)
        slots = self._layout.slots()
        if "pad_size" in output_args:  # packed into one row, padded, and sliced over the Ulysses ranks
            slots = torch.nn.functional.pad(slots, (0, output_args["pad_size"]), value=-1)[None]
            self._slots = slice_input_tensor(slots, dim=1, padding=False) if self._engine.use_ulysses_sp else slots
        else:
            self._is_token = inputs["attention_mask"].bool()
            self._slots = torch.full_like(inputs["input_ids"], -1).masked_scatter(self._is_token, slots)
        return inputs, output_args

    def _from_hidden(self, hidden: Tensor) -> dict[str, Tensor]:
        # The outputs leave the model in place of its logits, so that FSDP's backward hooks land on them.
        weight = self._head.weight
        return _at_live_positions(
            self._pass, self._layout, self._slots, hidden, lambda live: LinearHead(live.to(weight.dtype), weight)
        )

    def _outputs(self, output: Any, output_args: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        outputs = output.logits
        if not self._logit_free:
            outputs = _at_live_positions(self._pass, self._layout, self._slots, outputs, LogitsHead)
        if "pad_size" in output_args:
            gather = self._engine._gather_and_unpad_packed
            packed = {name: gather(values[0], output_args["pad_size"]) for name, values in outputs.items()}
        else:
            packed = {name: values[self._is_token] for name, values in outputs.items()}
        return {name: self._layout.as_sequences(values) for name, values in packed.items()}


class MegatronHeadAccess(HeadAccess):
    """verl calls the loss function twice: on this rank's logits [b, s / cp, V / tp], then on the gathered outputs."""

    def __init__(self, engine: Any) -> None:
        from megatron.core.utils import unwrap_model

        model = unwrap_model(engine.module[0])
        self._fp8_padding = model.config.fp8 in ("e4m3", "hybrid")
        self._cp_layout = engine._get_context_parallel_layout(model)

    def loss_function(self, token_pass: TokenPass) -> Callable[..., Any]:
        from megatron.core.parallel_state import get_tensor_model_parallel_group

        def logits_processor_and_loss(
            data: Any, student_logits: Tensor | None = None, data_format: str = "thd", **loss_arguments: Any
        ) -> Any:
            if student_logits is None:
                return token_pass(data=data, **loss_arguments)
            layout, group = ResponseLayout(data), get_tensor_model_parallel_group()
            slots = self._local_slots(layout, data_format)
            return _at_live_positions(token_pass, layout, slots, student_logits, lambda live: LogitsHead(live, group))

        return logits_processor_and_loss

    def _local_slots(self, layout: ResponseLayout, data_format: str) -> Tensor:
        """Sends the slots through the padding and splitting that the model's inputs went through."""
        from verl.models.mcore.util import preprocess_bshd_engine, preprocess_thd_engine

        from_one = layout.as_sequences(layout.slots() + 1)  # verl pads with 0
        if data_format == "thd":
            local = preprocess_thd_engine(from_one, use_fp8_padding=self._fp8_padding, cp_layout=self._cp_layout)
        else:
            width = tensordict_utils.get_non_tensor_data(layout.data, "forced_max_seqlen", None)
            local = preprocess_bshd_engine(from_one, use_fp8_padding=self._fp8_padding, forced_max_seqlen=width)
        return local[0] - 1
