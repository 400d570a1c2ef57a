"""verl's FSDP engine, both versions."""

from typing import Any
from unittest import mock

import torch.distributed.fsdp._fully_shard._fully_shard as fsdp2
import torch.distributed.fsdp._init_utils as fsdp1
from verl.utils import fsdp_utils
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from stand_ins import device
from stand_ins.environment import ENGINE_DEVICE
from stand_ins.on_device import OnDevice


def _load_to_device(model: Any) -> None:
    """For FSDP1, verl makes the device's name from its type and its number."""
    number = device.DEVICE.index if fsdp_utils.fsdp_version(model) == 1 else device.DEVICE
    with mock.patch.object(fsdp_utils, "get_device_id", lambda: number):
        fsdp_utils.load_fsdp_model_to_gpu(model)


@EngineRegistry.register(model_type="language_model", backend=["fsdp", "fsdp2"], device=ENGINE_DEVICE)
class FsdpEngine(OnDevice, FSDPEngineWithLMHead):
    verl_module = FSDPEngineWithLMHead.__module__

    def __init__(self, **configs: Any) -> None:
        # Stands for a mesh of GPUs.
        fsdp2._get_device_from_mesh = lambda mesh: device.DEVICE
        fsdp1._get_compute_device = lambda *_: device.DEVICE
        # Stands for weights on a GPU: FSDP1 refuses to broadcast any whose device type is "cpu".
        fsdp1._check_module_states_for_sync_module_states = lambda states: None
        transformer_impl.load_fsdp_model_to_gpu = _load_to_device
        super().__init__(**configs)
