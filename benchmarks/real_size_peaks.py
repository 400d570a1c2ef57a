"""Loaded into `real_size.py`'s run: notes the GPU's peak memory in the teacher's pass and in the update."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

_GIB = 2**30


def _with_peak(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def measured(*arguments: Any, **options: Any) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = method(*arguments, **options)
        peaks = {"tensors": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        with open(os.environ["PEAKS_FILE"], "a") as file:
            print(json.dumps({"phase": phase} | {name: peak / _GIB for name, peak in peaks.items()}), file=file)
        return result

    return measured


if module := sys.modules.get("verl_opd.integration.worker.learner"):
    module.Learner.score = _with_peak("teacher's pass", module.Learner.score)
    module.Learner.update = _with_peak("update", module.Learner.update)
