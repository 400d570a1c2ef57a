"""Stands for CUDA where Megatron names it: "cuda" means the second device."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stand_ins import device


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _on_second_device(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = device.DEVICE
        return factory(*args, **kwargs)

    return make


def _type(tensor: Tensor, *args: Any, real: Any = Tensor.type, **kwargs: Any) -> Any:
    """Megatron's optimizers accept only types such as torch.cuda.FloatTensor."""
    found = real(tensor, *args, **kwargs)
    asked_by_optimizer = sys._getframe(1).f_globals["__name__"].startswith("megatron.core.optimizer")
    return found.replace("torch.", "torch.cuda.") if asked_by_optimizer and isinstance(found, str) else found


def install() -> None:
    device.install()
    # The device itself.
    torch.cuda.current_device = lambda: device.DEVICE
    Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self.to(device.DEVICE)
    Tensor.type = _type
    for name in ("tensor", "zeros", "ones", "empty", "empty_like", "arange"):
        setattr(torch, name, _on_second_device(getattr(torch, name)))
    # Its streams: everything runs in order.
    torch.cuda.synchronize = device.synchronize
    torch.cuda.Stream = lambda *_, **__: torch.cpu.Stream()
    torch.cuda.stream, torch.cuda.current_stream = torch.cpu.stream, torch.cpu.current_stream
    # Its generator, whose states Megatron swaps. The host's does the drawing, and Megatron would warn of that.
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = _nothing
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)
