"""Calls a function of the whole batch. Between calls its `state` is bytes, as it is in a checkpoint."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from verl_opd.objectives.watched import WatchedFunction


@torch.no_grad()
def call_on_batch(
    watched: WatchedFunction, names: Iterable[str], fields: Mapping[str, Any], saved: bytes | None
) -> tuple[Tensor, bytes | None]:
    """The result [B, R], and the new state if the function keeps one. `fields` holds `mask`."""
    state = read_state(saved) if saved else {}
    result = watched.of_fields([state if name == "state" else fields[name] for name in names], fields["mask"])
    if not state:
        return result, None
    if packed := _packed(state):
        return result, packed
    key = next(key for key, value in state.items() if not _packed({key: value}))
    watched.failure = watched.failure or (
        f"leaves a {type(state[key]).__name__} in state[{key!r}], which a checkpoint cannot hold. "
        "Keep only tensors and Python numbers there."
    )
    return result, saved


def read_state(saved: bytes) -> dict[Any, Any]:
    return dict(torch.load(io.BytesIO(saved), weights_only=True))


def _packed(state: dict[Any, Any]) -> bytes | None:
    """None unless it can also be read back."""
    file = io.BytesIO()
    try:
        # A view would be saved with all of the tensor that it is from.
        torch.save({key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()}, file)
        read_state(file.getvalue())
    except Exception:
        return None
    return file.getvalue()
