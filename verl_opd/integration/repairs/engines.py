"""The repairs of a worker's engines, at the two moments when they are made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from omegaconf import DictConfig
from verl.workers.engine.fsdp import transformer_impl

from verl_opd.integration.repairs.activation_offload import offload_activations
from verl_opd.integration.repairs.adapters import set_adapters_dropout, settle_trainable_dtypes, shard_around_adapters
from verl_opd.integration.repairs.bridges import repair_bridges
from verl_opd.integration.repairs.fp32_buffers import keeping_fp32_buffers
from verl_opd.integration.repairs.gathered_dtypes import keep_gathered_dtypes
from verl_opd.integration.repairs.host_copies import wait_for_host_copies
from verl_opd.integration.repairs.model_class import load_any_causal_model
from verl_opd.integration.repairs.model_patches import apply_verls_patches
from verl_opd.integration.repairs.padded_batches import sort_padded_micro_batches
from verl_opd.integration.repairs.padding_index import restore_padding_index
from verl_opd.integration.repairs.saved_student import export_in_place_of_verl
from verl_opd.integration.repairs.snapshots import repair_snapshots
from verl_opd.integration.repairs.token_counts import count_every_token
from verl_opd.integration.repairs.whole_weights import send_merged_weights_whole


@contextmanager
def building_engines() -> Iterator[None]:
    """Around the building of a worker's models, teachers included."""
    repair_bridges()
    keep_gathered_dtypes()
    repair_snapshots()
    wait_for_host_copies()
    load_any_causal_model()
    shard_around_adapters()
    sort_padded_micro_batches()
    transformer_impl.apply_monkey_patch = apply_verls_patches
    transformer_impl.enable_activation_offloading = offload_activations
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile sdpa anew for each micro-batch's shape
    with keeping_fp32_buffers():
        yield


def repair_student(engine: Any, model: DictConfig, has_adapter: bool) -> None:
    """Once the student is built, and before its first pass. `model` is `actor_rollout_ref.model`."""
    if engine.engine_config.strategy == "megatron":
        count_every_token(engine)
        return
    export_in_place_of_verl(engine)
    send_merged_weights_whole(engine)
    set_adapters_dropout(engine, model.lora.dropout)
    if "pad_token_id" not in model.override_config:
        restore_padding_index(engine)
    if has_adapter:
        settle_trainable_dtypes(engine)
