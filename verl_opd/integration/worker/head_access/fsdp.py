"""The head of verl's FSDP engines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.ulysses import gather_outputs_and_unpad, slice_input_tensor

from verl_opd.config.guards.findings import LOSS
from verl_opd.config.lookups import attention_of
from verl_opd.core.heads.linear import LinearHead
from verl_opd.core.heads.logits import LogitsHead
from verl_opd.errors import UserError
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.repairs.padded_batches import PACKING
from verl_opd.integration.worker.head_access.base import HeadAccess, LivePositions, is_plain
from verl_opd.integration.worker.token_passes import TokenPass
from verl_opd.models.trial import padding_mask_for


class FsdpHeadAccess(HeadAccess):
    """Replaces methods on the engine instance: verl's hook for losses gets logits that are already built."""

    def __init__(self, engine: Any, logit_free: bool, packing: str | None, kernel: str) -> None:
        self._engine, self._packing = engine, packing
        self._logit_free, self._kernel = logit_free, kernel
        self._prepare_inputs = engine.prepare_model_inputs
        engine.prepare_model_inputs = self._inputs
        engine.prepare_model_outputs = self._outputs
        if logit_free:
            # Only inside the head's own forward is its weight whole, tied or not.
            head = engine.module.get_output_embeddings()
            self._head = getattr(head, "_fsdp_wrapped_module", head)
            if not is_plain(self._head, torch.nn.Linear):
                raise UserError(
                    f"The head of {engine.model_config.path}, a {type(self._head).__name__}, has a bias or a forward "
                    f"of its own, which the logit-free head would leave out. Set {LOSS}.logit_free=false."
                )
            self._head.forward = self._from_hidden

    def set_flags(self, data: Any) -> None:
        super().set_flags(data)
        tensordict_utils.assign_non_tensor(data, **{PACKING: self._packing})

    def loss_function(self, token_pass: TokenPass) -> Callable[..., Any]:
        self._pass = token_pass
        return token_pass

    def _inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, output_args = self._prepare_inputs(micro_batch=micro_batch)
        self._index = ResponseIndex(micro_batch)
        slots = self._index.slots()
        if "pad_size" in output_args:  # packed into one row, padded, and sliced over the Ulysses ranks
            slots = torch.nn.functional.pad(slots, (0, output_args["pad_size"]), value=-1)[None]
            slots = slice_input_tensor(slots, dim=1, padding=False) if self._engine.use_ulysses_sp else slots
        else:
            self._tokens = inputs["attention_mask"].nonzero(as_tuple=True)
            slots = torch.full_like(inputs["input_ids"], -1).index_put(self._tokens, slots)
            inputs["attention_mask"] = padding_mask_for(
                attention_of(self._engine.model_config), inputs["attention_mask"]
            )
        self._live = LivePositions(self._index, slots)  # now, so that nothing waits between the body and the head
        return inputs, output_args

    def _from_hidden(self, hidden: Tensor) -> dict[str, Tensor]:
        # The outputs leave the model in place of its logits, so that FSDP's backward hooks land on them.
        weight = self._head.weight
        return self._live.run(self._pass, hidden, lambda live: LinearHead(live.to(weight.dtype), weight, self._kernel))

    def _outputs(self, output: Any, output_args: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        outputs = output.logits
        if not self._logit_free:
            outputs = self._live.run(self._pass, outputs, LogitsHead)
        if "pad_size" in output_args:
            packed = {name: self._whole_row(values[0], output_args["pad_size"]) for name, values in outputs.items()}
        else:
            packed = {name: values[self._tokens] for name, values in outputs.items()}
        return {name: self._index.as_sequences(values) for name, values in packed.items()}

    def _whole_row(self, values: Tensor, padding: int) -> Tensor:
        """Undoes what `_inputs` did to the slots of a packed row."""
        if self._engine.use_ulysses_sp:
            values = gather_outputs_and_unpad(values, gather_dim=0)
        return values[: len(values) - padding]
