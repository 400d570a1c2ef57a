"""What both engines' access to the head has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils

from verl_opd.core.heads.protocol import Head
from verl_opd.integration.batch.response_index import ResponseIndex
from verl_opd.integration.worker.token_passes import TokenPass


class HeadAccess(ABC):
    has_head = True  # False on a pipeline's stages before the last

    @abstractmethod
    def loss_function(self, token_pass: TokenPass) -> Callable[..., Any]:
        """What the engine takes as its loss function."""

    def set_flags(self, data: Any) -> None:
        """Turns off verl's own work on the logits. The pass applies the temperature itself, in fp32."""
        flags = {"temperature": 1.0, "calculate_entropy": False, "distillation_only": True, "compute_loss": True}
        tensordict_utils.assign_non_tensor(data, **flags, distillation_use_topk=False)


def is_plain(layer: Any, kind: type[torch.nn.Module]) -> bool:
    """Whether its forward is just that of `kind`, with no bias. Ours takes its place, and would drop any wrapper."""
    return getattr(getattr(layer, "forward", None), "__func__", None) is kind.forward and layer.bias is None


class LivePositions:
    """Those of a rank's positions [b, s] whose `slots` name a live token. Finding them waits for the device."""

    def __init__(self, index: ResponseIndex, slots: Tensor) -> None:
        self._index, self._slots, self._live = index, slots, (slots >= 0).nonzero(as_tuple=True)

    def run(self, token_pass: TokenPass, values: Tensor, as_head: Callable[[Tensor], Head]) -> dict[str, Tensor]:
        """Runs the pass on the live rows of `values` [b, s, width]. The outputs, [b, s, ...], are 0 elsewhere."""
        live, token_pass.last_index = self._live, self._index
        # The engines run the loss under autocast, which would lower some of the maths to bf16.
        with torch.autocast(values.device.type, enabled=False):
            outputs = token_pass.at_tokens(as_head(values[live]), self._index, self._slots[live])
        return {
            name: output.new_zeros((*self._slots.shape, *output.shape[1:])).index_put(live, output)
            for name, output in outputs.items()
        }
