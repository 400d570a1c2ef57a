"""The check of a model's files, which is made before Ray, or else as the model is loaded."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from verl_opd.models.adapters import USUAL_PLACES, adapters_beside
from verl_opd.models.quantization import quantization_of
from verl_opd.models.skeleton import build_skeleton
from verl_opd.models.weights import BadFiles, fit_of, read_headers, weight_files


@dataclass(frozen=True)
class Inspection:
    unused_tensors: Collection[str]
    other_adapters: list[str]


def inspect_files(
    location: str, skeleton: Any, named: str, adapter_key: str | None, download: bool = False
) -> Inspection | None:
    """Raises BadFiles, with the whole message. Returns None if the weights are not there to be checked.

    `named` is the override that chose the model, and `adapter_key` the key that would put an adapter on it, unless
    that is set. Without a skeleton, only the files themselves are checked.
    """
    beside = adapters_beside(location)
    if "" in beside:
        raise BadFiles(
            f"{named} has an adapter among its own files, which only some loaders would apply. Move the adapter_* "
            f"files to a folder of their own{f', and set {adapter_key} to it' if adapter_key else ''}."
        )
    if adapter_key and (usual := [place for place in beside if place in USUAL_PLACES]):
        folder = os.path.join(location, usual[0])
        raise BadFiles(
            f"{named} holds only base weights, and the adapter beside them would be left out. "
            f"Set {adapter_key}={folder}, or move that folder away to use the base."
        )
    try:
        files = weight_files(location, download)
        headers = read_headers(files)
        if not (files and skeleton):
            return None
        fit = fit_of(headers, skeleton)
        fit.require("its config.json")
    except BadFiles as fault:
        raise BadFiles(
            f"{named} {fault}. Download or save the model again; if it has an adapter, merge that first."
        ) from None
    return Inspection(fit.unused, beside if adapter_key else [])


def require_sound_files(model_config: Any, named: str, adapter_key: str | None, must_build: bool = True) -> None:
    """Downloads the files of verl's `HFModelConfig`. transformers would fill in what they lack with random values."""
    hf_config, skeleton = model_config.hf_config, None
    if not quantization_of(hf_config):
        try:
            skeleton = build_skeleton(hf_config, model_config.trust_remote_code)
        except Exception:
            if must_build:  # Megatron has code of its own
                raise
    inspect_files(model_config.local_path, skeleton, named, adapter_key, download=True)
