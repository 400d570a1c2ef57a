"""Compiles the kernels for one GPU architecture, with no GPU, and prints what each of them uses as JSON.

It goes through Triton's own dispatch, so it also shows which calls compile. The interpreter must be off.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.head_counts import PASSES, Step, without_data
from verl_opd.core.heads import kernel_trial, triton_passes


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    numbers = {name.lower(): int(number) for name, number in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    has = {what: what in kernel.asm["ptx"] for what in ("ld.global.v4", "cp.async.bulk.tensor", "wgmma")}
    return numbers | has | {"name": kernel.name, "shared": kernel.metadata.shared}


def main(capability):
    target, compiled = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(kernel, *arguments, **options):
        # A view on the meta device has the address of its offset, so Triton sees its true alignment.
        result = kernel.run(*arguments, grid=(1,), warmup=True, **options)
        compiled[result.hash] = result

    with without_data(compile_only, on_hopper=capability == 90):
        for dtype, case in product(kernel_trial._DTYPES, kernel_trial._CASES):
            kernel_trial._results(triton_passes, torch.device("meta"), kernel_trial.TWO_BLOCKS, dtype, *case)
        by_the_check = len(compiled)
        for (positions, vocab), run in product(
            [(1, 50_257), (16, 151_936), (1283, 151_669), (16_385, 32_001)], PASSES.values()
        ):
            run(Step(positions, vocab, 2048))
    print(json.dumps({"by_the_check": by_the_check, "kernels": [usage(kernel) for kernel in compiled.values()]}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
