"""Under context parallelism, verl 0.9.0 and the main of August 2026 gather each output in fp32, token ids included."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt
from torch import Tensor

from verl_opd.integration.repairs.faults import found


@functools.cache
def keep_gathered_dtypes() -> None:
    wrapt.register_post_import_hook(_wrap_the_gathering, "verl.models.mcore.model_forward")


def _wrap_the_gathering(module: ModuleType) -> None:
    wrapt.wrap_function_wrapper(module, "postprocess_thd_engine", in_the_outputs_dtype)


def in_the_outputs_dtype(gather: Callable[..., Tensor], _: Any, arguments: Any, options: Any) -> Tensor:
    """fp32 holds every id below 16,777,216 exactly."""
    output, gathered = arguments[0], gather(*arguments, **options)
    if isinstance(output, Tensor) and found("outputs gathered in another dtype", gathered.dtype != output.dtype):
        return gathered.to(output.dtype)
    return gathered
