"""Counts what the head would do on a GPU, without one: launches, bytes moved, and peak memory. These are not times.

    TRITON_INTERPRET=1 python benchmarks/head_counts.py

torch's operations run on tensors that have no data. Each counts as one launch, and moves each operand and result once.
A Triton kernel runs on one row in the interpreter, where its loads and stores are counted.
"""

import argparse
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from verl_opd.core.comparison import DivergenceChoice, SamplingSpec, TeacherStates, compare
from verl_opd.core.divergences import Divergence, jsd, reverse_kl
from verl_opd.core.heads import linear, projection, triton_fused_passes, triton_passes
from verl_opd.core.symbols import SharedVocabulary, SymbolScores, top_symbols

TOPK = 64


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes_of(tensor: Tensor) -> int:
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


class Counts(TorchDispatchMode):
    """An operation that waits for the device raises, since it would have to read a tensor's data."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes_moved = self.peak_bytes = self._live_bytes = 0
        self._bytes_per_row: dict[Any, int] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        # The meta kernels of products lack `out_dtype`.
        result = kwargs["out"] if "mm" in name and "out" in kwargs else operation(*args, **kwargs)
        if not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            read = _tensors(args[1:] if name in ("index", "copy_", "new_zeros", "zero_") else args)
            self.launches += 1
            self.bytes_moved += sum(map(_bytes_of, read + _tensors(result) * (2 if name == "index" else 1)))
        given = [tensor.untyped_storage() for tensor in _tensors((args, kwargs))]
        for storage in (tensor.untyped_storage() for tensor in _tensors(result)):
            if not any(storage is each for each in given):
                self._add_live(storage.nbytes())
                weakref.finalize(storage, self._add_live, -storage.nbytes())
        return result

    def launch(self, launch: Callable[..., None], kernel: Any, *arguments: Any, **options: int) -> None:
        key = kernel, *(each.shape[1:] if isinstance(each, Tensor) else each for each in arguments), *options.items()
        if key not in self._bytes_per_row:
            with _disable_current_modes(), _counting_memory_accesses() as accesses:
                launch(kernel, *(_one_row(each) if isinstance(each, Tensor) else each for each in arguments), **options)
            self._bytes_per_row[key] = sum(accesses)
        self.launches += 1
        self.bytes_moved += len(arguments[0]) * self._bytes_per_row[key]

    def _add_live(self, size: int) -> None:
        self._live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _one_row(tensor: Tensor) -> Tensor:
    return torch.zeros(1, tensor.stride(0), dtype=tensor.dtype)[:, : tensor.shape[1]]


@contextmanager
def _counting_memory_accesses() -> Iterator[list[int]]:
    accesses: list[int] = []

    def counted(name: str, place_of_mask: int) -> Any:
        original = getattr(InterpreterBuilder, name)

        def access(builder: Any, pointers: Any, *arguments: Any) -> Any:
            accesses.append(
                int(arguments[place_of_mask].data.sum()) * pointers.get_element_ty().primitive_bitwidth // 8
            )
            return original(builder, pointers, *arguments)

        return patch.object(InterpreterBuilder, name, access)

    with counted("create_masked_load", 0), counted("create_masked_store", 1):
        yield accesses


@contextmanager
def without_data(launch: Callable[..., None], on_hopper: bool = False) -> Iterator[None]:
    """Sends tensors on the meta device down a GPU's route, and each kernel to `launch`."""
    with (
        patch.object(triton_fused_passes, "_hopper_processors", lambda device: 132 * on_hopper),
        patch.object(triton_fused_passes, "_launch", lambda kernel, _, *rest, **more: launch(kernel, *rest, **more)),
        patch.object(linear, "passes_for", lambda *_: triton_passes),
        patch.object(projection, "_widens_in_products", lambda hidden, weight: hidden.itemsize == 2),
        patch.object(triton_passes, "_launch", launch),
        patch.object(torch, "autocast", partial(_autocast_on_cpu, torch.autocast)),
    ):
        yield


def _autocast_on_cpu(autocast: Any, device_type: str, **options: Any) -> Any:
    return autocast("cpu", **options)  # it knows no meta device


class Step:
    """The calls that training makes for one micro-batch, on the meta device."""

    def __init__(self, positions: int, vocab: int, width: int, dtype: torch.dtype = torch.bfloat16) -> None:
        empty = partial(torch.empty, device="meta")
        self.layer = [empty(rows, width, dtype=dtype, requires_grad=True) for rows in (positions, vocab)]
        self.states = TeacherStates(*(empty(rows, width * 5 // 4, dtype=dtype) for rows in (positions, vocab)))
        self.sampled, self.sampling = empty(positions, dtype=torch.long), SamplingSpec(1.0, vocab)
        self.vocabulary = SharedVocabulary(vocab, (vocab - 3, vocab - 1), merge_stops=True)
        top = empty(positions, TOPK, dtype=torch.long), empty(positions, TOPK)
        self.scores = SymbolScores(*top, *(empty(positions) for _ in range(4)))

    def teacher(self) -> list[Tensor]:
        top_symbols(linear.LinearHead(self.states.hidden, self.states.weight), TOPK, self.sampled, self.vocabulary)
        return []

    def student(self, function: Divergence = reverse_kl, support: str = "teacher_topk") -> list[Tensor]:
        """Returns the gradients."""
        head, choice = linear.LinearHead(*self.layer), DivergenceChoice(function, support)
        outputs = compare(head, self.sampled, self.scores, self.sampling, self.vocabulary, choice, self.states)
        return list(torch.autograd.grad(outputs["divergence"].mean(), self.layer))


PASSES: dict[str, Callable[[Step], list[Tensor]]] = {
    "teacher's top 64": Step.teacher,
    "student, top 64": Step.student,
    "student, its own top 64": partial(Step.student, support="student_topk"),
    "student, full reverse KL": partial(Step.student, support="full"),
    "student, full JSD": partial(Step.student, function=jsd, support="full"),
}


def count(name: str, positions: int, vocab: int = 151_936, width: int = 2048) -> tuple[int, float, float]:
    """Launches, bytes a logit, and the peak in MiB above the inputs and, in backward, the weight's gradient."""
    step, counts = Step(positions, vocab, width), Counts()
    gradients = projection.Projection.gradients

    def leaving_out_the_weights_gradient(student: projection.Projection, *arguments: Any) -> Any:
        counts._add_live(-student.weight.nbytes)
        return gradients(student, *arguments)

    with (
        without_data(partial(counts.launch, triton_passes._launch)),
        patch.object(projection.Projection, "gradients", leaving_out_the_weights_gradient),
        counts,
    ):
        PASSES[name](step)
    return counts.launches, counts.bytes_moved / (positions * vocab), counts.peak_bytes / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--positions", type=int, nargs="+", default=[16_384, 65_536])
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--width", type=int, default=2048, help="the student's; the teacher is a quarter wider")
    args = parser.parse_args()
    print("| pass | T | launches | bytes a logit | extra MiB |\n|---|---|---|---|---|")
    for positions in args.positions:
        for name in PASSES:
            launches, moved, peak = count(name, positions, args.vocab, args.width)
            print(f"| {name} | {positions:,} | {launches:,} | {moved:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
