"""The variables that carry the stand-ins into every process of a run."""

import os
import sys
from pathlib import Path

BF16 = "STAND_IN_BF16"
COUNTS = "STAND_IN_COUNTS"
ENGINE_DEVICE = "stand_in"
MEGATRON_FOLDER = Path(sys.prefix) / "stand-ins"


def variables(*, megatron: bool, bf16: bool = False, counts: Path | None = None) -> dict[str, str]:
    folders = [os.environ.get("PYTHONPATH"), Path(__file__).parents[1], MEGATRON_FOLDER if megatron else None]
    modules = [os.environ.get("VERL_USE_EXTERNAL_MODULES"), "stand_ins.hooks"]
    return {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "VERL_USE_EXTERNAL_MODULES": ",".join(filter(None, modules)),
        "VERL_ENGINE_DEVICE": ENGINE_DEVICE,
        # Stands for fused and compiled kernels: each runs as the plain operations that define it.
        "TORCHDYNAMO_DISABLE": "1",
        BF16: "1" if bf16 else "",
        COUNTS: str(counts or ""),
    }
