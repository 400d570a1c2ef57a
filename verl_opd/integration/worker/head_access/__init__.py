"""Runs a `TokenPass` inside one of verl's engines, which differ in where the head is and how tokens are spread."""

from typing import Any

import torch
from verl.utils.device import get_device_id

from verl_opd.config.guards.findings import LOSS
from verl_opd.core.heads.kernel_choice import KernelUnavailable, passes_for
from verl_opd.errors import UserError
from verl_opd.integration.worker.head_access.base import HeadAccess
from verl_opd.integration.worker.head_access.fsdp import FsdpHeadAccess
from verl_opd.integration.worker.head_access.megatron import MegatronHeadAccess

__all__ = ["HeadAccess", "check_kernels", "head_access_for"]


def head_access_for(engine: Any, logit_free: bool, packing: str | None = None, kernel: str = "auto") -> HeadAccess:
    if engine.engine_config.strategy == "megatron":
        return MegatronHeadAccess(engine, logit_free, kernel)
    return FsdpHeadAccess(engine, logit_free, packing, kernel)


def check_kernels(kernel: str) -> None:
    """Before any model is loaded, where the first pass over a head would come only after the first rollouts."""
    try:
        passes_for(kernel, torch.empty(0, device=get_device_id()).device)
    except KernelUnavailable as error:
        raise UserError(f"{LOSS}.head_kernel={kernel}: {error}") from None
