"""verl casts a whole FSDP model to `model_dtype`, and rounded RoPE frequencies misplace later tokens. Patch 0014."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def keeping_fp32_buffers() -> Iterator[None]:
    from transformers import PreTrainedModel

    cast = PreTrainedModel.to

    @functools.wraps(cast)
    def cast_all_but_fp32_buffers(model: Any, *arguments: Any, **options: Any) -> Any:
        exact = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.dtype == torch.float32
        ]
        cast(model, *arguments, **options)
        for module, name, buffer in exact:
            if (rounded := getattr(module, name)).dtype != buffer.dtype:
                setattr(module, name, buffer.to(rounded.device))
        return model

    PreTrainedModel.to = cast_all_but_fp32_buffers
    try:
        yield
    finally:
        PreTrainedModel.to = cast
