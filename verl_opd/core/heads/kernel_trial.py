"""How far a set of kernels is from the torch ones, on made-up layers."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from verl_opd.core.divergences import Divergence, jsd, mixed_kl
from verl_opd.core.heads import tile_passes
from verl_opd.core.heads.passes import Passes
from verl_opd.core.heads.projection import Request
from verl_opd.core.log_probs import NO_ID

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# A divergence and a width. Hopper's fused kernels take the first, in three steps with a ragged end.
_CASES = ((None, 144), (None, 12), (mixed_kl, 16), (jsd, 16))
# Of the largest magnitude. Gradients may be rounded to bf16, or multiplied in TF32.
VALUE_BOUND, GRADIENT_BOUND = 1e-4, 2**-5


@dataclass(frozen=True)
class Size:
    positions: int
    vocab: int


TWO_BLOCKS = Size(2, 4200)  # of a kernel, with a ragged end
SEVERAL_TILES = Size(2100, 50_257)


@dataclass(frozen=True)
class Difference:
    what: str
    error: float
    is_of_gradient: bool

    @property
    def is_tolerable(self) -> bool:
        return self.error <= (GRADIENT_BOUND if self.is_of_gradient else VALUE_BOUND)


def differences(passes: Passes, device: torch.device, size: Size) -> Iterator[Difference]:
    for dtype in _DTYPES:
        for case in _CASES:
            # The call may come from any pass, also one without gradients.
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
                actual, expected = (_results(each, device, size, dtype, *case) for each in (passes, tile_passes))
            for name, right in expected.items():
                error = (actual[name] - right).abs().max() / right.abs().max()
                yield Difference(f"{name}, in {dtype}", float(error.nan_to_num(torch.inf)), "gradient" in name)


def _results(
    passes: Passes, device: torch.device, size: Size, dtype: torch.dtype, divergence: Divergence | None, width: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)  # the run's own random numbers stay as they are
    # Eighths give the same logits in any order of summing, and many ties.
    hidden, weight, their_hidden, their_weight = (
        (torch.randint(-12, 13, (rows, width), generator=generator, device="cpu") / 8).to(device, dtype)
        for rows in (size.positions, size.vocab) * 2
    )
    ids = torch.tensor([[0, size.vocab - 1, NO_ID]] * size.positions, device=device)
    request = Request(0.7, size.vocab, torch.float32, entropy=True, divergence=divergence)
    layer = hidden.requires_grad_(), weight.requires_grad_()
    raw = passes.score(*layer, ids, (their_hidden, their_weight) if divergence else None, request)
    outputs = {
        "the logits": raw.picked,
        "the normalizer": raw.others,
        "the entropy": raw.entropy,
        "the divergence": raw.divergence,
    }
    results = {name: values for name, values in outputs.items() if values is not None}
    # A sum over positions, since a mean over thousands would underflow in fp16.
    total = torch.stack([values.mean() * size.positions for values in results.values()]).sum()
    results["the hidden states' gradient"], results["the weight's gradient"] = torch.autograd.grad(total, layer)
    if not divergence:
        with torch.no_grad():
            results["the top k"] = passes.top(*layer, ids, Request(0.7, size.vocab, torch.float32, topk=4)).picked
    return {name: values.detach().float() for name, values in results.items()}
