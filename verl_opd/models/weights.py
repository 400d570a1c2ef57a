"""Holds a model's weight files against its architecture, from their headers alone."""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from verl_opd.errors import UserError, first_line
from verl_opd.models.skeleton import quietly

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# Constants that older releases of transformers stored with the weights.
_CONSTANTS = (r"\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")
_NAMED = 3


class BadFiles(UserError):
    """The message goes on from the name of the model or adapter."""


@dataclass(frozen=True)
class Fit:
    missing: Collection[str]
    misshapen: Collection[str]
    unused: Collection[str]

    def require(self, whose: str) -> None:
        faults = [f"lacks {listed(self.missing)}"] if self.missing else []
        faults += [f"has the wrong shape for {listed(self.misshapen)}"] if self.misshapen else []
        if faults:
            faults += [f"holds {listed(self.unused)}, which the model does not have"] if self.unused else []
            raise BadFiles(f"does not fit {whose}: it {'; it '.join(faults)}")


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMED} more tensors" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more


def _find_files(location: str, names: list[str], download: bool) -> list[str]:
    from transformers.utils.hub import cached_files

    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_files(location, names, local_files_only=not download, **lenient) or []


def find_file(location: str, name: str, download: bool) -> str | None:
    """`location` is a folder, or a name on the hub."""
    return next(iter(_find_files(location, [name], download)), None)


def find_json(location: str, name: str) -> dict[str, Any] | None:
    """None unless it is on this machine, and readable."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(Path(find_file(location, name, download=False) or "").read_bytes()))
    return None


def weight_files(location: str, download: bool = False) -> list[str]:
    """Those that transformers would load; none if there are none, or if some are not downloaded yet."""
    for name in _WEIGHT_FILES:
        if whole := find_file(location, name, download):
            return [whole]
        if index := find_file(location, f"{name}.index.json", download):
            shards = _shards_of(Path(index))
            files = _find_files(location, shards, download)
            absent = [shard for shard in shards if not any(file.endswith(shard) for file in files)]
            if absent and (download or os.path.isdir(location)):
                raise BadFiles(f"lacks {', '.join(absent[:_NAMED])}, which its {name}.index.json lists")
            return [] if absent else files
    return []


def _shards_of(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise BadFiles(f"has a damaged {index.name} ({first_line(error)})") from None


def read_headers(files: Iterable[str | Path]) -> dict[str, Tensor]:
    """Tensors on the meta device."""
    from transformers.modeling_utils import load_state_dict

    headers: dict[str, Tensor] = {}
    for file in files:
        try:
            headers |= load_state_dict(str(file), map_location="meta")  # transformers 5.3 takes no Path
        except Exception as error:
            raise BadFiles(f"has a cut or damaged {Path(file).name} ({first_line(error)})") from None
    return headers


def fit_of(headers: dict[str, Tensor], skeleton: Any) -> Fit:
    from transformers.core_model_loading import revert_weight_conversion

    tensors, tied = skeleton.state_dict(), skeleton.all_tied_weights_keys
    expected = revert_weight_conversion(skeleton, tensors)
    copies = revert_weight_conversion(skeleton, {name: tensors[name] for name in tied})
    fit = Fit(
        missing=_without(expected.keys() - copies.keys() - headers.keys(), skeleton._keys_to_ignore_on_load_missing),
        misshapen=[
            _shapes(name, headers[name].shape, expected[name].shape)
            for name in expected.keys() & headers.keys()
            if headers[name].shape != expected[name].shape
        ],
        unused=_without(headers.keys() - expected.keys(), skeleton._keys_to_ignore_on_load_unexpected),
    )
    if fit.missing and (fit.unused or copies.keys() & headers.keys()):
        try:
            return _fit_as_loaded(headers, skeleton)
        except RuntimeError:  # it could not join the experts, and does not say which
            pass
    return fit


def _fit_as_loaded(headers: dict[str, Tensor], skeleton: Any) -> Fit:
    """transformers reads more names than it writes. Its loader knows them all, and takes seconds for an MoE."""
    with quietly(), _TiedCopiesAreEqual():
        _, found = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=headers,
            dtype=torch.float32,
            device_map="meta",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    misshapen = [_shapes(*mismatch) for mismatch in found["mismatched_keys"]]
    return Fit(found["missing_keys"], misshapen, _without(found["unexpected_keys"], None))


class _TiedCopiesAreEqual(TorchFunctionMode):
    """The loader compares their values, which headers lack."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function is torch.equal or function(*args, **(kwargs or {}))


def _without(names: Iterable[str], patterns: Iterable[str] | None) -> list[str]:
    ignored = re.compile("|".join([*_CONSTANTS, *(patterns or ())]))
    return [name for name in names if not ignored.search(name)]


def _shapes(name: str, stored: Iterable[int], needed: Iterable[int]) -> str:
    return f"{name} ({list(stored)}, not {list(needed)})"
