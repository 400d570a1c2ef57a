"""A model's stored tensors, read one at a time, so that no model needs to fit in memory."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from safetensors import safe_open
from torch import Tensor

from verl_opd.models.weights import read_headers


@dataclass(frozen=True)
class Stored:
    header: Tensor  # on the meta device
    read: Callable[[], Tensor]


def tensors_in(files: Sequence[str]) -> dict[str, Stored]:
    """Of safetensors files."""
    return {
        name: Stored(header, functools.partial(_read, file, name))
        for file in files
        for name, header in read_headers([file]).items()
    }


def _read(file: str, name: str) -> Tensor:
    """A file that stayed open would keep all the pages that were read."""
    with safe_open(file, "pt") as stream:
        tensor: Tensor = stream.get_tensor(name)
    return tensor
