"""Which kernels a linear head runs. Triton's are trusted only after they have agreed with torch's in this process."""

import importlib.util
import logging
import os
from functools import cache

import torch

from verl_opd.core.heads import kernel_trial, tile_passes
from verl_opd.core.heads.passes import Passes

_LOGGER = logging.getLogger(__name__)
KERNELS = ("auto", "triton", "torch")


class KernelUnavailable(RuntimeError):
    """Triton was asked for by name, and cannot be used."""


def require_known(kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"kernel={kernel!r} is unknown. Choose from {', '.join(KERNELS)}.")


def passes_for(kernel: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Passes:
    """`dtype` is that of the results. The first call for a device compiles and checks every kernel."""
    if kernel == "triton":
        if obstacle := obstacle_to_triton(device, dtype) or _failure(device):
            raise KernelUnavailable(f"The Triton kernels cannot be used: {obstacle}. Choose auto or torch.")
    elif kernel == "torch" or not _is_gpu(device) or obstacle_to_triton(device, dtype) or not _works_or_warns(device):
        return tile_passes
    return triton_passes()


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def triton_passes() -> Passes:
    from verl_opd.core.heads import triton_passes as passes

    return passes


def obstacle_to_triton(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    if not _is_gpu(device) and os.environ.get("TRITON_INTERPRET") != "1":
        return f"they need a GPU, and the tensors are on {device}"
    if not has_triton():
        return "Triton is not installed"
    return None if dtype == torch.float32 else f"they compute in fp32, not in {dtype}"


@cache
def _works_or_warns(device: torch.device) -> bool:
    if failure := _failure(device):
        _LOGGER.warning("The logit-free head runs in plain torch, which is slower, since %s.", failure)
    return not failure


@cache
def _failure(device: torch.device) -> str | None:
    try:
        found = kernel_trial.differences(triton_passes(), device, kernel_trial.TWO_BLOCKS)
        differing = next((each.what for each in found if not each.is_tolerable), None)
    except Exception as error:  # the compiler, its tools and the driver each raise their own
        return f"Triton failed on {device} ({type(error).__name__}: {error})"
    return differing and f"Triton and torch disagree on {device} in {differing}"
