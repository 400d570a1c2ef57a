"""verl moves weights and optimizer states to the host with `non_blocking`. Nothing may read them until they arrive.

Where verl has waited, or has made a blocking copy, nothing is under way and these waits return at once.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from verl.utils.device import get_torch_device

OFFLOADS = {
    "verl.workers.engine.fsdp.transformer_impl": ("offload_fsdp_model_to_cpu", "offload_fsdp_optimizer"),
    "verl.workers.engine.megatron.transformer_impl": ("offload_megatron_model_to_cpu", "offload_megatron_optimizer"),
}


@functools.cache
def wait_for_host_copies() -> None:
    wrapt.wrap_function_wrapper(FSDPModule, "_apply", _wait_for_each_shard)
    for name in OFFLOADS:
        wrapt.register_post_import_hook(_wait_after_offloads, name)


def _wait_after_offloads(engine_module: ModuleType) -> None:
    for name in OFFLOADS[engine_module.__name__]:
        wrapt.wrap_function_wrapper(engine_module, name, _then_wait)


def _then_wait(offload: Callable[..., None], _: Any, arguments: Any, options: Any) -> None:
    offload(*arguments, **options)
    get_torch_device().synchronize()


def _wait_for_each_shard(apply: Callable[..., Any], _: Any, arguments: Any, options: Any) -> Any:
    """Before `to` returns, FSDP2 pads each uneven shard, by a copy on the host."""
    convert, *others = arguments

    def convert_and_wait(tensor: Tensor) -> Tensor:
        converted: Tensor = convert(tensor)
        if converted.is_cpu and converted.device != tensor.device:
            get_torch_device().synchronize()
        return converted

    return apply(convert_and_wait, *others, **options)
