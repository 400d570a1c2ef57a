"""What one process can tell of its machine: the releases, the device, and whether the head's kernels work on it."""

import math
import platform
import socket

import torch

from verl_opd.core.heads import kernel_choice, kernel_trial
from verl_opd.errors import first_line
from verl_opd.releases import installed_versions
from verl_opd.selftest.evidence import Rank

_PACKAGES = (
    *("verl-opd", "verl", "torch", "triton", "transformers", "peft", "ray", "TransferQueue", "vllm", "sglang"),
    *("flash-attn", "megatron-core", "megatron-bridge", "mbridge", "transformer-engine"),
)


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()} | installed_versions(_PACKAGES)
    if torch.cuda.is_available():
        found["CUDA"] = str(torch.version.cuda or torch.version.hip)
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def examine(device: torch.device, dtype: str, head_kernel: str) -> Rank:
    rank = Rank(socket.gethostname(), _name_of(device), dtype, versions())
    if obstacle := "head_kernel=torch" if head_kernel == "torch" else kernel_choice.obstacle_to_triton(device):
        rank.about_kernels = obstacle
        return rank
    size = kernel_trial.SEVERAL_TILES if device.type == "cuda" else kernel_trial.TWO_BLOCKS  # an interpreter is slow
    try:
        found = list(kernel_trial.differences(kernel_choice.triton_passes(), device, size))
    except Exception as error:  # the compiler, its tools and the driver each raise their own
        rank.kernel_errors, rank.about_kernels = (math.inf, math.inf), f"Triton failed: {first_line(error)}"
        return rank
    values, gradients = ([each.error for each in found if each.is_of_gradient is kind] for kind in (False, True))
    rank.kernel_errors = max(values), max(gradients)
    rank.about_kernels = next((f"first in {each.what}" for each in found if not each.is_tolerable), "")
    return rank


def _name_of(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device.type.upper()} ({platform.machine()})"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} ({card.total_memory / 2**30:.0f} GiB)"
