"""Calls a user's function so that masked tokens do no harm, and anything else that goes wrong is noted.

Nothing is raised: the other ranks would wait for this one in a collective. They all ask for `fault` before the update.
"""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from verl_opd.core.log_probs import at_least_fp32
from verl_opd.errors import first_line
from verl_opd.objectives.fields import zero_outside

_BAD_VALUE = "returns NaN or infinity at a token that counts. Clamp what it divides by or takes the log of."
_BAD_GRADIENT = "has a gradient that is NaN or infinite at a token that counts. Clamp the input of its roots and logs."


class WatchedFunction:
    def __init__(self, label: str, function: Callable[..., Any]) -> None:
        self.label, self.function = label, function
        self.gave_gradient = False
        self.failure: str | None = None  # it raised, or returned the wrong thing
        self._not_finite: dict[str, Tensor] = {}  # on the device, so that no micro-batch waits for them

    def fault(self) -> str | None:
        problem = self.failure or next((problem for problem, found in self._not_finite.items() if found), None)
        return problem and f"{self.label} {problem}"

    def of_fields(self, fields: Sequence[Any], mask: Tensor) -> Tensor:
        """[B, R], and 0 outside the mask."""
        return self.finite(self._call(fields, mask.shape, mask.device, mask), mask).masked_fill(~mask, 0)

    def of_distributions(self, student: Tensor, teacher: Tensor, schedule: Sequence[float] = ()) -> Tensor:
        """Pass the result through `finite` once it is known which tokens count."""
        if not student.numel():
            return student.sum(dim=-1)
        return self._call((student, teacher, *schedule), student.shape[:-1], student.device, None).to(student.dtype)

    def finite(self, values: Tensor, mask: Tensor) -> Tensor:
        return self._zero_if_not_finite(values, mask, _BAD_VALUE)

    def _zero_if_not_finite(self, values: Tensor, counts: Tensor, problem: str) -> Tensor:
        broken = ~values.isfinite()
        self._not_finite[problem] = zero_outside(counts, broken).any() | self._not_finite.get(problem, False)
        return values.masked_fill(broken, 0)

    def _call(self, inputs: Sequence[Any], shape: torch.Size, device: torch.device, mask: Tensor | None) -> Tensor:
        # Copies, since the function may work in place.
        copies = [each.clone() if isinstance(each, Tensor) else each for each in inputs]
        trained = [place for place, each in enumerate(copies) if isinstance(each, Tensor) and each.requires_grad]
        starts = [get_gradient_edge(copies[place]) for place in trained]
        result = self._result(copies, shape, device)
        if not trained:
            return result.detach()
        self.gave_gradient |= result.requires_grad
        end = get_gradient_edge(result) if result.requires_grad else None
        return _WatchedBackward.apply(self, result.detach(), mask, end, starts, *(inputs[place] for place in trained))

    def _result(self, inputs: Sequence[Any], shape: torch.Size, device: torch.device) -> Tensor:
        # A bare torch.arange then lands beside the inputs.
        on_device: AbstractContextManager[Any] = nullcontext() if device == torch.device("cpu") else device
        try:
            with on_device, torch.autocast(device.type, enabled=False):
                result = self.function(*inputs)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[:2][-1]
            problem = (
                f"raises {type(error).__name__}: {first_line(error)} ({where.filename}, line {where.lineno}). "
                "Correct the function or its options."
            )
        else:
            if isinstance(result, Tensor) and result.shape == shape:
                return at_least_fp32(result).to(device)
            got = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            problem = f"returns {got}, and must return one number for each token: a tensor of the shape {list(shape)}."
        self.failure = self.failure or problem
        return torch.zeros(shape, device=device)


class _WatchedBackward(torch.autograd.Function):
    """Runs the backward pass of the function's graph by itself, under `_ZeroWins`."""

    @staticmethod
    def forward(
        ctx: Any,
        watched: WatchedFunction,
        result: Tensor,
        mask: Tensor | None,
        end: GradientEdge | None,
        starts: list[GradientEdge],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.call = watched, mask, end, starts, [(each.shape, each.dtype) for each in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        watched, mask, end, starts, likenesses = ctx.call
        found: Sequence[Tensor | None] = [None] * len(starts)
        try:
            with _ZeroWins():
                if end is not None:
                    found = torch.autograd.grad([end], starts, [upstream], allow_unused=True)
        except RuntimeError as error:
            watched.failure = watched.failure or f"cannot be differentiated: {first_line(error)}. Correct it."
        counts = upstream != 0 if mask is None else mask
        gradients = [
            upstream.new_zeros(shape, dtype=dtype)
            if gradient is None
            else watched._zero_if_not_finite(gradient, counts, _BAD_GRADIENT)
            for gradient, (shape, dtype) in zip(found, likenesses, strict=True)
        ]
        return None, None, None, None, None, *gradients


class _ZeroWins(TorchDispatchMode):
    """0 × infinity and 0 / 0 are 0.

    A masked token sends back a gradient of 0. Where its result was infinite, autograd would turn that into NaN, and a
    sum along the row would spread it to the tokens that count.
    """

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **(options or {}))
        if operation is torch.ops.aten.mul.Tensor:
            return result.masked_fill(result.isnan() & ((arguments[0] == 0) | (arguments[1] == 0)), 0)
        if operation is torch.ops.aten.div.Tensor:
            return result.masked_fill(result.isnan() & (arguments[0] == 0), 0)
        return result
