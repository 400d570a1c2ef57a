"""Turns the `config.json` that verl saves back into one for anybody's machine and anybody's further training."""

from collections.abc import Collection
from typing import Any

import torch

_FROM_THE_TOKENIZER = ("pad_token_id", "bos_token_id", "eos_token_id")


def with_original_token_ids(saved: dict[str, Any], original: dict[str, Any], chosen: Collection[str]) -> dict[str, Any]:
    """verl puts the tokenizer's in, and transformers would never train the input embedding of that pad token.

    `chosen` are the keys that the user has overridden.
    """
    config = dict(saved)
    for key in set(_FROM_THE_TOKENIZER) - set(chosen):
        if key == "eos_token_id" and not (isinstance(original.get(key), list) and saved.get(key) in original[key]):
            continue  # with another model's tokenizer, the student has learnt to stop at that one's
        if key in original:
            config[key] = original[key]
        elif config.get(key) is not None:  # the class's default holds, as it did
            del config[key]
    if isinstance(text := saved.get("text_config"), dict):
        nested = original.get("text_config")  # older files of some families are flat
        config["text_config"] = with_original_token_ids(text, original if nested is None else nested, chosen)
    return config


def without_attention_kernel(saved: dict[str, Any]) -> dict[str, Any]:
    """transformers would insist on the run's, also where it is not installed. Plain attention runs everywhere."""
    return {key: value for key, value in saved.items() if key != "attn_implementation" or value == "eager"}


def dtype_name_of(weights: Collection[torch.Tensor]) -> str | None:
    """Some models keep a few vectors in fp32 whatever their dtype."""
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point() and weight.dim() > 1}
    return str(dtypes.pop() if len(dtypes) == 1 else torch.float32).removeprefix("torch.") if dtypes else None


def with_setting(saved: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Also in each part of the config that has such a key."""
    parts = {name: part | {key: value} for name, part in saved.items() if isinstance(part, dict) and key in part}
    return saved | parts | {key: value}
