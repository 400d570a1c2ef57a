"""Repairs of verl's FSDP engine and of Megatron's two bridges, made as the models are built."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import wrapt
from verl.utils import fsdp_utils
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.worker.activation_offload import offload_activations
from verl_opd.integration.worker.host_copies import wait_for_host_copies
from verl_opd.integration.worker.model_loading import load_any_causal_model
from verl_opd.integration.worker.padded_batches import sort_padded_micro_batches

_HEAD, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"


@contextmanager
def building_engines() -> Iterator[None]:
    """verl casts a whole FSDP model to `model_dtype`, and rounded RoPE frequencies misplace the later tokens."""
    from transformers import PreTrainedModel

    _repair_bridges()
    _repair_snapshots()
    wait_for_host_copies()
    load_any_causal_model()
    sort_padded_micro_batches()
    transformer_impl.enable_activation_offloading = offload_activations
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile sdpa anew for each micro-batch's shape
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


def set_adapters_dropout(engine: Any, rate: float) -> None:
    """A continued adapter brings the rate of its first training, and rollouts are sampled without it."""
    for name, module in engine.module.named_modules():
        if isinstance(module, torch.nn.Dropout) and ".lora_dropout." in name:
            module.p = rate


def settle_trainable_dtypes(engine: Any) -> None:
    """FSDP2 notes the dtypes of what trains at its first forward pass. With the adapter off, it would find none."""
    if engine.engine_config.strategy == "fsdp2":
        with engine.eval_mode():
            engine.module._get_fsdp_state()._lazy_init()


@functools.cache
def _repair_snapshots() -> None:
    """Between the updates of a batch, `separate_async` sets the weights aside and scores with the old ones.

    On FSDP2, verl takes `.cpu()` of each shard, which is no copy where the shard is offloaded. Restoring the old
    weights then overwrites those that were set aside.
    """
    save, load = fsdp_utils.fsdp2_sharded_save_to_cpu, fsdp_utils.fsdp2_sharded_load_from_cpu

    def save_a_copy(model: Any) -> Any:
        model.reshard()  # after a forward pass, the root still holds its whole parameters
        shards, layout = save(model)
        for name, parameter in model.named_parameters():
            if parameter.device == torch.device("cpu"):
                shards[name] = shards[name][0].clone(), shards[name][1]
        return shards, layout

    def load_into_the_shards(model: Any, *snapshot: Any) -> None:
        model.reshard()
        load(model, *snapshot)

    fsdp_utils.fsdp2_sharded_save_to_cpu, fsdp_utils.fsdp2_sharded_load_from_cpu = save_a_copy, load_into_the_shards


@functools.cache
def _repair_bridges() -> None:
    wrapt.register_post_import_hook(_give_each_mbridge_its_names, "mbridge.core.bridge")
    wrapt.register_post_import_hook(_tie_across_virtual_stages, "megatron.bridge.models.conversion.model_bridge")


def _give_each_mbridge_its_names(module: Any) -> None:
    """For a tied model, mbridge renames the head in a table that the whole family shares; for Llama, not at all."""
    initialize = module.Bridge.__init__

    @functools.wraps(initialize)
    def initialize_with_own_table(bridge: Any, *arguments: Any, **options: Any) -> None:
        names = bridge._DIRECT_MAPPING = dict(bridge._DIRECT_MAPPING)
        initialize(bridge, *arguments, **options)
        if getattr(bridge.hf_config, "tie_word_embeddings", False) and {_HEAD, _EMBEDDING} <= names.keys():
            names[_HEAD] = names[_EMBEDDING]

    module.Bridge.__init__ = initialize_with_own_table


def _tie_across_virtual_stages(module: Any) -> None:
    """Megatron-Bridge looks for a tied head in a rank's first chunk, but interleaving puts it in the last."""
    broadcast = getattr(module.MegatronModelBridge, "_broadcast_shared_embeddings", None)

    def broadcast_to_the_head(bridge: Any, chunks: Any) -> None:
        ends_in_head = getattr(module.unwrap_model(chunks)[-1], "post_process", False)
        broadcast(bridge, chunks[-1:] if ends_in_head else chunks)  # type: ignore[misc]

    if broadcast:
        module.MegatronModelBridge._broadcast_shared_embeddings = broadcast_to_the_head
