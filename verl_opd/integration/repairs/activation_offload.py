"""`enable_activation_offload` on FSDP: what a model's body saves for its backward pass waits on the host.

verl's takes two views of one tensor for each other (patch 0043), and fails unless every FSDP unit runs exactly once,
returns a tensor and reads back all that it saved. This one counts nothing. Its copies are on the model's stream, and so
in order.

It stays on: a failed try of verl's would leave its autograd hooks in the process. It uses none of verl's code, so it is
right on any verl.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_HOST = torch.device("cpu")


def offload_activations(model: torch.nn.Module, *_: Any) -> None:
    """Under gradient checkpointing, those are the layers' inputs."""
    forward, saving = model.forward, _Saving()

    @functools.wraps(forward)
    def forward_and_offload(*arguments: Any, **options: Any) -> Any:
        saving.start()
        try:
            with torch.autograd.graph.saved_tensors_hooks(saving.pack, lambda restore: restore()):
                return forward(*arguments, **options)
        finally:
            saving.stop()

    model.forward = forward_and_offload
    if head := model.get_output_embeddings():  # type: ignore[operator]
        head.register_forward_pre_hook(lambda *_: saving.stop())  # the backward pass starts with what the head saves


class _Saving:
    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[Any, dict[Any, _StorageCopy]] | None = None

    def start(self) -> None:
        self._copies = WeakKeyDictionary()

    def stop(self) -> None:
        self._copies = None

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A storage is copied whole and once, and each view of it comes back with its own strides and offset."""
        if self._copies is None or not _is_activation(tensor):
            return tensor.detach().detach  # a reference to a saved output itself would keep its graph for ever
        copies, contents = self._copies.setdefault(tensor.untyped_storage(), {}), (tensor.dtype, tensor._version)
        if contents not in copies:
            copies[contents] = _StorageCopy(tensor)
        return functools.partial(copies[contents].view, tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_activation(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.device != _HOST and not isinstance(tensor._base, torch.nn.Parameter)


class _StorageCopy:
    """It returns to the device when it is first read, and is freed with the last tensor that was saved from it."""

    def __init__(self, tensor: Tensor) -> None:
        whole = tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        self._device, self._values = tensor.device, whole.to(_HOST, non_blocking=True)

    def view(self, shape: torch.Size, strides: tuple[int, ...], offset: int | torch.SymInt) -> Tensor:
        self._values = self._values.to(self._device, non_blocking=True)
        return self._values.as_strided(shape, strides, offset)
