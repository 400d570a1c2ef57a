"""Time and memory of the logit-free head, next to stock verl, TRL, Liger and the bare matrix products.

    python benchmarks/head.py --sizes 1024x256 256x1024 --long-sizes 10240x256

On a GPU it needs only torch and Triton, with PYTHONPATH=. if the package is not installed.
Every measurement runs in a fresh process, and the cases take turns.
Time is the median of the rounds: CPU time on one thread, and otherwise wall time. A GPU repeats its passes for 1.5 s,
since it cannot keep the clock of a lone pass. Compilation is not counted. Memory is the peak above the inputs and the
weight's gradient. The floor is the bare products: three, or four with a teacher's head.

The top-64 losses differ by design: reverse KL with a tail here, and truncated forward KL in verl. verl's also finds the
student's top 64, and TRL's the entropy. On a CPU, TRL runs its torch fallback.

verl behaves differently when it can import the peers, so install them apart and set PYTHONPATH=build/peers:

    pip install --no-deps --target build/peers trl==1.20.0 liger-kernel==0.8.7 triton
"""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median

import torch
from head_cases import CASES, CPU_FLOOR_BLOCK, Inputs, Pass, make_inputs
from head_floor_probe import FloorProbe
from peak_memory import resident_bytes

MIB = 2**20
# By device: the sizes for every case, and the long ones.
_SIZES = {"cpu": ([(1024, 256), (256, 1024), (256, 2048)], [(10240, 256)]), "cuda": ([(16384, 2048)], [(65536, 2048)])}
_WARM_UP_POSITIONS, _WARM_UP_VOCAB = 128, 8192
_SECONDS_ON_A_GPU = 1.5


@dataclass(frozen=True)
class Job:
    case: str
    positions: int
    width: int
    vocab: int
    dtype: str
    device: str


@dataclass(frozen=True)
class Measurement:
    seconds: float
    extra_mib: float  # the peak, above the inputs and the weight's gradient
    loss: float | None
    floor_seconds: float | None  # at the speed that the core had meanwhile; only on one CPU thread


def _reset_peak(device: str) -> int:
    """Forget the peak so far, and return the bytes in use."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    # Pages that the warm-up freed would otherwise be used again without being counted.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")


def _on_one_thread(device: str) -> bool:
    return device == "cpu" and torch.get_num_threads() == 1


def _clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    # On one thread, CPU time is wall time without the waits for the probe and for other programs.
    return time.thread_time() if _on_one_thread(device) else time.perf_counter()


def _sustained_seconds(run: Pass, inputs: Inputs) -> float:
    """A GPU runs a lone pass at a clock that its power limit does not let it keep."""
    times: list[float] = []
    while sum(times) < _SECONDS_ON_A_GPU:
        inputs.hidden.grad = inputs.weight.grad = None
        start = _clock("cuda")
        run()
        times.append(_clock("cuda") - start)
    return median(times)


def measure(job: Job) -> Measurement:
    case, dtype = CASES[job.case], getattr(torch, job.dtype)
    inputs = make_inputs(job.positions, job.width, job.vocab, dtype, job.device)
    run = case.prepare(inputs)
    if case.compiles or job.device == "cuda":
        run()
        inputs.hidden.grad = inputs.weight.grad = None
    else:
        case.prepare(make_inputs(_WARM_UP_POSITIONS, job.width, _WARM_UP_VOCAB, dtype, job.device))()
    probe, (rows, columns) = None, CPU_FLOOR_BLOCK
    rows = min(rows, job.positions)
    if _on_one_thread(job.device):
        probe = FloorProbe(CASES[case.floor].prepare(make_inputs(rows, job.width, columns, dtype, job.device)))
    before = _reset_peak(job.device)
    with probe or nullcontext():
        start = _clock(job.device)
        loss = run()
        seconds = _clock(job.device) - start
    peak = torch.cuda.max_memory_allocated() if job.device == "cuda" else resident_bytes("VmHWM")
    gradient = 0 if inputs.weight.grad is None else inputs.weight.grad.nbytes
    seconds = _sustained_seconds(run, inputs) if job.device == "cuda" else seconds
    floor = probe.seconds_per_block() * job.positions * job.vocab / (rows * columns) if probe else None
    return Measurement(seconds, (peak - before - gradient) / MIB, None if loss is None else loss.item(), floor)


def measure_in_fresh_process(job: Job, threads: int) -> Measurement | str:
    """The measurement, or why there is none."""
    command = [sys.executable, __file__, "--job", json.dumps(asdict(job))]
    child = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": str(threads)}, capture_output=True, text=True)
    if child.returncode:
        return f"exit status {child.returncode}: {child.stderr.strip().rpartition(chr(10))[2][:200]}"
    return Measurement(**json.loads(child.stdout.splitlines()[-1]))


def installed_cases(names: list[str]) -> list[str]:
    """Prints the version of each package, and names the cases that must be skipped."""
    for package in dict.fromkeys(CASES[name].package for name in names):
        try:
            print(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            skipped = [name for name in names if CASES[name].package == package]
            print(f"{package} is not installed: skipping {', '.join(skipped)}")
            names = [name for name in names if name not in skipped]
    return names


def print_table(results: dict[str, list[Measurement]], failures: dict[str, str]) -> None:
    """Times are medians over the rounds; memory is the most that any round took."""
    seconds = {name: median(run.seconds for run in runs) for name, runs in results.items() if runs}
    print("| case | seconds | time / floor | extra MiB | loss |\n|---|---|---|---|---|")
    for name in seconds:
        runs, floor = results[name], seconds.get(CASES[name].floor)
        ratios = [run.seconds / divisor for run in runs if (divisor := run.floor_seconds or floor)]
        cells = [name, f"{seconds[name]:.3g}", f"{median(ratios):.2f}" if ratios else ""]
        cells += ["", ""] if runs[0].loss is None else [f"{max(r.extra_mib for r in runs):.0f}", f"{runs[0].loss:.5f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    for name, reason in failures.items():
        print(f"{name} failed with {reason}", flush=True)


def compare(names: list[str], size: tuple[int, int], rounds: int, args: argparse.Namespace) -> bool:
    """Prints one table, and returns whether every case ran."""
    results: dict[str, list[Measurement]] = {name: [] for name in names}
    failures: dict[str, str] = {}
    for turn in range(rounds):
        # Alternate rounds run backwards, so that a drift in the machine's speed favours no one.
        for name in [name for name in (names[::-1] if turn % 2 else names) if name not in failures]:
            outcome = measure_in_fresh_process(Job(name, *size, args.vocab, args.dtype, args.device), args.threads)
            print(f"round {turn + 1}, {name}: {outcome}", file=sys.stderr, flush=True)
            if isinstance(outcome, str):
                failures[name] = outcome
            else:
                results[name].append(outcome)
    print(f"\nT={size[0]}, H={size[1]}, V={args.vocab}, {args.dtype}, rounds={rounds}\n")
    print_table(results, failures)
    return not failures


def size(text: str) -> tuple[int, int]:
    positions, width = map(int, text.split("x"))
    return positions, width


def main() -> int:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_sizes = partial(parser.add_argument, type=size, nargs="*", metavar="TxH")
    add_sizes("--sizes", help="for every case; by default those of the docs, which depend on the device")
    add_sizes("--long-sizes", help="for memory: ours alone, one round")
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default bfloat16 on cuda, float32 on cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(asdict(measure(Job(**json.loads(args.job))))))
        return 0
    if args.device == "cuda" and not gpu:
        parser.error("--device cuda needs a GPU, and torch sees none.")
    args.dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")

    print(torch.cuda.get_device_name() if args.device == "cuda" else f"CPU, threads={args.threads}")
    names = installed_cases([name for name in args.cases if args.device == "cuda" or not CASES[name].needs_gpu])
    ours = [name for name in names if name.startswith(("ours", "triton"))]
    sizes, long_sizes = _SIZES[args.device]
    complete = [compare(names, size, args.rounds, args) for size in (sizes if args.sizes is None else args.sizes)]
    complete += [compare(ours, size, 1, args) for size in (long_sizes if args.long_sizes is None else args.long_sizes)]
    return 0 if all(complete) else 1


if __name__ == "__main__":
    sys.exit(main())
