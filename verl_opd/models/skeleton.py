"""A model's own modules at their real sizes, with no weights behind them."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def auto_class_of(hf_config: Any) -> Any:
    import transformers

    named = getattr(hf_config, "auto_map", {})
    is_vision = type(hf_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if "AutoModelForCausalLM" not in named and (is_vision or "AutoModelForImageTextToText" in named):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def quietly() -> Iterator[None]:
    """transformers and peft warn of what happens to a skeleton as if it were a real model."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def build_skeleton(hf_config: Any, trust_remote_code: bool) -> Any:
    """In fp32, on the meta device."""
    with quietly(), torch.device("meta"):
        return auto_class_of(hf_config).from_config(
            copy.deepcopy(hf_config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=trust_remote_code,
        )
