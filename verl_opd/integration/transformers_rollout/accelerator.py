"""What the server asks of a GPU, and has no need of on a CPU."""

import math

import torch
from verl.utils.device import get_torch_device, set_expandable_segments


def prepare_for_decoding(device: torch.device) -> None:
    """The cache grows by a token at a time. Each length would leave a gap in memory, and cuDNN would plan for each."""
    if device.type != "cpu":
        set_expandable_segments(True)
        torch.backends.cuda.enable_cudnn_sdp(False)


def card_bytes(device: torch.device) -> float:
    return math.inf if device.type == "cpu" else get_torch_device().mem_get_info()[1]


def give_back_unused_memory(device: torch.device) -> None:
    if device.type != "cpu":
        get_torch_device().empty_cache()
