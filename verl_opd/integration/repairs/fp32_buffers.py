"""verl casts a whole FSDP model to `model_dtype`, and rounded RoPE frequencies misplace later tokens. Patch 0014."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.repairs.faults import found
from verl_opd.integration.replacing import replaced


@contextmanager
def keeping_fp32_buffers() -> Iterator[None]:
    """Notes what a cast rounds, and puts back what is still rounded when verl is about to shard the model."""
    from transformers import PreTrainedModel

    cast, choose_policy = PreTrainedModel.to, transformer_impl.get_fsdp_wrap_policy
    originals: list[tuple[Module, str, torch.Tensor]] = []

    @functools.wraps(cast)
    def cast_and_note(model: Any, *arguments: Any, **options: Any) -> Any:
        exact = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.dtype == torch.float32
        ]
        cast(model, *arguments, **options)
        originals.extend(each for each in exact if each[0].get_buffer(each[1]).dtype != torch.float32)
        return model

    def restore() -> None:
        while originals:
            module, name, exact = originals.pop()
            buffer = module.get_buffer(name)
            if found("rounded fp32 buffers", buffer.dtype != exact.dtype):
                setattr(module, name, exact.to(buffer.device))

    def restore_and_choose_policy(*arguments: Any, **options: Any) -> Any:
        restore()
        return choose_policy(*arguments, **options)

    with (
        replaced(PreTrainedModel, "to", cast_and_note),
        replaced(transformer_impl, "get_fsdp_wrap_policy", restore_and_choose_policy),
    ):
        yield
    restore()  # of a model that was not sharded that way
