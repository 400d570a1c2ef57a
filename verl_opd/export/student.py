"""The trained student's tensors under the names that loaders expect, with any adapter merged in."""

import copy
from pathlib import Path
from typing import Any

import psutil
import torch

from verl_opd.errors import UserError
from verl_opd.export.choice import SavedStudent
from verl_opd.export.original import Original
from verl_opd.models.adapters import adapter_file, examine_adapter, read_adapter_config
from verl_opd.models.merging import merged_as_read, save_merged
from verl_opd.models.quantization import quantization_of
from verl_opd.models.tensors import Stored, tensors_in
from verl_opd.models.weights import BadFiles, fit_of, weight_files


def student_tensors(
    saved: SavedStudent, original: Original, skeleton: Any, scratch: Path, trust_remote_code: bool
) -> dict[str, Stored]:
    """Without a skeleton, as for a model that only Megatron has code for, they are taken as they are."""
    try:
        own = weight_files(str(saved.folder)) if saved.has_weights else []
        if saved.has_weights and not own:
            raise BadFiles("lacks model.safetensors.index.json")
        if saved.adapter:
            location, files = (str(saved.folder), own) if own else (original.location, original.weights)
            tensors = _merged(location, files, saved.adapter, skeleton, scratch, trust_remote_code)
        else:
            tensors = tensors_in(own)
        if skeleton and (saved.adapter or not quantization_of(skeleton.config)):
            fit_of({name: each.header for name, each in tensors.items()}, skeleton).require("its config.json")
    except BadFiles as fault:
        raise UserError(f"{saved.adapter or saved.folder} {fault}. Restore it, or choose another --step.") from None
    return tensors


def _merged(
    location: str, files: list[str], adapter: Path, skeleton: Any, scratch: Path, trust_remote_code: bool
) -> dict[str, Stored]:
    if not skeleton:
        raise UserError(f"transformers cannot build this model, so {adapter} cannot be merged. Publish that folder.")
    lora_config, file = read_adapter_config(str(adapter)), str(adapter_file(str(adapter)))
    found = examine_adapter(copy.deepcopy(skeleton), lora_config, file)
    if skeleton.all_tied_weights_keys and (found.changes_head or found.changes_embedding):
        raise UserError(
            f"{adapter} changes one of two tied weights, and a merge would change both. Publish that folder."
        )
    are_plain = all(each.endswith(".safetensors") for each in (*files, file)) and not quantization_of(skeleton.config)
    base = _only_the_models(tensors_in(files), skeleton) if found.is_plain and are_plain else None
    if base and (tensors := merged_as_read(base, tensors_in([file]), lora_config)):
        return tensors
    needed, free = sum(weight.nbytes for weight in skeleton.parameters()), psutil.virtual_memory().available
    if needed > free:
        raise UserError(
            f"To merge {adapter}, peft holds the whole model in fp32, which takes {needed / 2**30:,.1f} GiB. "
            f"{free / 2**30:,.1f} GiB of memory is free. Export on a machine with more."
        )
    save_merged(location, copy.deepcopy(skeleton.config), str(adapter), scratch, "float32", trust_remote_code)
    return tensors_in(weight_files(str(scratch)))


def _only_the_models(tensors: dict[str, Stored], skeleton: Any) -> dict[str, Stored] | None:
    """Without such layers as predict further tokens, which the saved config lacks. None if they have other names."""
    from transformers.core_model_loading import revert_weight_conversion

    expected = revert_weight_conversion(skeleton, skeleton.state_dict())
    kept = {name: stored for name, stored in tensors.items() if name in expected}
    return None if fit_of({name: each.header for name, each in kept.items()}, skeleton).missing else kept


def without_tied_copies(tensors: dict[str, Stored], skeleton: Any) -> tuple[dict[str, Stored], bool]:
    """Also says whether training has parted them. vLLM would ignore the head of a model that its config calls tied."""
    from transformers.core_model_loading import revert_weight_conversion

    weights, copies = skeleton.state_dict(), []
    for pair in skeleton.all_tied_weights_keys.items():
        tied, source = (next(iter(revert_weight_conversion(skeleton, {name: weights[name]}))) for name in pair)
        if tied in tensors and source in tensors:
            if not torch.equal(tensors[tied].read(), tensors[source].read()):
                return tensors, True
            copies.append(tied)
    return {name: stored for name, stored in tensors.items() if name not in copies}, False
