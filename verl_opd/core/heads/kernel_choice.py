"""Which kernels a linear head runs. Triton's are trusted only after they have agreed with torch's in this process."""

import importlib.util
import logging
import os
from functools import cache

import torch
from torch import Tensor

from verl_opd.core.divergences import Divergence, jsd, mixed_kl
from verl_opd.core.heads import tile_passes
from verl_opd.core.heads.passes import Passes
from verl_opd.core.heads.projection import Request
from verl_opd.core.log_probs import NO_ID

_LOGGER = logging.getLogger(__name__)
KERNELS = ("auto", "triton", "torch")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DIVERGENCES = (None, mixed_kl, jsd)
# Two blocks of a kernel, and a ragged end.
_POSITIONS, _VOCAB, _WIDTH = 2, 4200, 16
# Of the largest magnitude. Gradients may be rounded to bf16, or multiplied in TF32.
_VALUE_BOUND, _GRADIENT_BOUND = 1e-4, 2**-5


class KernelUnavailable(RuntimeError):
    """Triton was asked for by name, and cannot be used."""


def require_known(kernel: str) -> None:
    if kernel not in KERNELS:
        raise ValueError(f"kernel={kernel!r} is unknown. Choose from {', '.join(KERNELS)}.")


def passes_for(kernel: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Passes:
    """`dtype` is that of the results. The first call for a device compiles and checks every kernel."""
    if kernel == "triton":
        if obstacle := _obstacle(device, dtype) or _failure(device):
            raise KernelUnavailable(f"The Triton kernels cannot be used: {obstacle}. Choose auto or torch.")
    elif kernel == "torch" or not _is_gpu(device) or _obstacle(device, dtype) or not _works_or_warns(device):
        return tile_passes
    return _triton_passes()


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _triton_passes() -> Passes:
    from verl_opd.core.heads import triton_passes

    return triton_passes


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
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
        # The first call may come from any pass, also one without gradients.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            differing = _first_difference(_triton_passes(), device)
    except Exception as error:  # the compiler, its tools and the driver each raise their own
        return f"Triton failed on {device} ({type(error).__name__}: {error})"
    return differing and f"Triton and torch disagree on {device} in {differing}"


def _first_difference(passes: Passes, device: torch.device) -> str | None:
    for dtype in _DTYPES:
        for divergence in _DIVERGENCES:
            actual, expected = (_results(each, device, dtype, divergence) for each in (passes, tile_passes))
            for name, right in expected.items():
                bound = _GRADIENT_BOUND if "gradient" in name else _VALUE_BOUND
                if not (actual[name] - right).abs().max() <= bound * right.abs().max():
                    return f"{name}, in {dtype}"
    return None


def _results(
    passes: Passes, device: torch.device, dtype: torch.dtype, divergence: Divergence | None
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)  # the run's own random numbers stay as they are
    # Eighths give the same logits in any order of summing, and many ties.
    hidden, weight, their_hidden, their_weight = (
        (torch.randint(-12, 13, (rows, _WIDTH), generator=generator, device="cpu") / 8).to(device, dtype)
        for rows in (_POSITIONS, _VOCAB) * 2
    )
    ids = torch.tensor([[0, _VOCAB - 1, NO_ID]] * _POSITIONS, device=device)
    request = Request(0.7, _VOCAB, torch.float32, entropy=True, divergence=divergence)
    layer = hidden.requires_grad_(), weight.requires_grad_()
    raw = passes.score(*layer, ids, (their_hidden, their_weight) if divergence else None, request)
    outputs = {
        "the logits": raw.picked,
        "the normalizer": raw.others,
        "the entropy": raw.entropy,
        "the divergence": raw.divergence,
    }
    results = {name: values for name, values in outputs.items() if values is not None}
    gradients = torch.autograd.grad(torch.stack([values.mean() for values in results.values()]).sum(), layer)
    results["the hidden states' gradient"], results["the weight's gradient"] = gradients
    if not divergence:
        with torch.no_grad():
            results["the top k"] = passes.top(*layer, ids, Request(0.7, _VOCAB, torch.float32, topk=4)).picked
    return {name: values.detach().float() for name, values in results.items()}
