"""Loaded into a run through `model.external_lib`: breaks the workers in the ways that PLANTED_FAULTS lists."""

import os

import torch
import torch.distributed as dist
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

FAULTS = os.environ["PLANTED_FAULTS"].split(",")


def plant(fault, method):
    def replace(faulty):
        stock = getattr(FSDPEngine, method)
        if fault in FAULTS:
            setattr(FSDPEngine, method, lambda engine, *a, **k: faulty(engine, lambda: stock(engine, *a, **k)))

    return replace


@plant("stale sampler", "get_per_tensor_param")
def _(engine, proceed):
    if not hasattr(engine, "first_weights"):
        engine.first_weights = [(name, weight.clone()) for name, weight in proceed()[0]]
    return iter(engine.first_weights), None


@plant("leak", "initialize")
def _(engine, proceed):
    from transformers import masking_utils

    masking_utils.find_packed_sequence_indices = lambda position_ids: None  # only now, or the guards would see it
    return proceed()


@plant("scaled gradient", "optimizer_step")
def _(engine, proceed):
    for weight in engine.module.parameters():
        weight.grad *= dist.get_world_size()
    return proceed()


@plant("wrong tile", "initialize")
def _(engine, proceed):
    from verl_opd.core.heads import triton_kernels, triton_passes

    launch = triton_passes._launch

    def spoiling_the_last_ids(kernel, *arguments, **options):
        launch(kernel, *arguments, **options)
        if kernel is triton_kernels.differentiate:
            arguments[2][:, -100:] = 0

    triton_passes._launch = spoiling_the_last_ids
    return proceed()


@plant("lost optimizer", "load_checkpoint")
def _(engine, proceed):
    proceed()
    for state in engine.optimizer.state.values():
        torch._foreach_zero_([state["exp_avg"], state["exp_avg_sq"]])
