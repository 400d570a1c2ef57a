"""The checks that need a GPU, most valuable first. Each prints as it goes, and has a time limit of its own."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_SECONDS_TO_CLEAN_UP = 5


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of python
    seconds: int
    needs: tuple[str, ...] = ()  # modules
    variables: dict[str, str] = field(default_factory=dict)


def stages(on_cpu: bool) -> list[Stage]:
    """Without vLLM, their limits add up to less than 8 minutes."""
    workers = ["-n", str(min(6, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
    marked = "triton and not gpu" if on_cpu else "gpu"
    tests = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *workers, "-m", marked]
    tests += [f"tests/kernels/test_{name}.py" for name in ("triton_head", "fused_head", "kernel_choice")]
    tests += [] if on_cpu else ["tests/core/test_linear_head.py", "tests/core/test_linear_head_usage.py"]
    head = ["benchmarks/head.py", "--rounds", "1", "--long-sizes", "--cases", "floor", "ours-top64", "triton-top64"]
    head += ["verl-top64", *(["--sizes", "64x64"] if on_cpu else ["liger-reverse-kl"])]
    selftest = ["-m", "verl_opd", "selftest", "hardware=cpu" if on_cpu else "trainer.n_gpus_per_node=1"]
    return [
        Stage("kernels", tests, 80, ("triton", "pytest"), {"TRITON_INTERPRET": "1"} if on_cpu else {}),
        Stage("benchmark", head, 90),
        Stage("selftest", [*selftest, "actor_rollout_ref.rollout.name=transformers"], 300),
        Stage("selftest-vllm", [*selftest, "actor_rollout_ref.rollout.name=vllm"], 900, ("vllm",)),
    ]


def run(stage: Stage, log: Path, patience: float) -> str:
    """Gives the verdict."""
    if missing := [name for name in stage.needs if not importlib.util.find_spec(name)]:
        return f"skipped: {' and '.join(missing)} is not installed"
    start, is_late = time.monotonic(), threading.Event()
    child = subprocess.Popen(
        [sys.executable, "-u", *stage.arguments],
        cwd=ROOT,
        env=os.environ | stage.variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    timer = threading.Timer(patience * stage.seconds, lambda: (is_late.set(), _end(child)))
    timer.start()
    try:
        with open(log, "wb", buffering=0) as file:
            while chunk := os.read(child.stdout.fileno(), 65536):
                file.write(chunk)
                os.write(sys.stdout.fileno(), chunk)
        child.wait()
    finally:
        timer.cancel()
        _end(child)
    if is_late.is_set():
        return f"FAILED: not done after {patience * stage.seconds:.0f} s; PATIENCE=2 doubles each limit"
    outcome = f"FAILED with status {child.returncode}" if child.returncode else "passed"
    return f"{outcome}, in {time.monotonic() - start:.0f} s"


def _end(child: subprocess.Popen[bytes]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, number)
            child.wait(_SECONDS_TO_CLEAN_UP)


def has_gpu() -> bool:
    return not subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundle", type=Path, help="a tar file of packages, for a host that cannot install them")
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), help="the folder for the logs")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with Triton's interpreter")
    arguments = parser.parse_args()
    if arguments.bundle and not arguments.bundle.is_file():
        parser.error(f"--bundle {arguments.bundle} is not a file")
    if not (arguments.rehearse or has_gpu()):
        print("Everything is skipped, since torch sees no CUDA device. REHEARSE=1 tries the same steps on the CPU.")
        return 0
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    arguments.results.mkdir(parents=True, exist_ok=True)
    verdicts = []
    with tempfile.TemporaryDirectory(prefix="bundle-") as site:
        if arguments.bundle:
            with tarfile.open(arguments.bundle) as bundle:
                bundle.extractall(site, filter="data")
        sys.path.insert(0, site)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, str(ROOT), os.environ.get("PYTHONPATH")]))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the bundle again
        for stage in stages(on_cpu=arguments.rehearse):
            print(f"\n== {stage.name}", flush=True)
            verdicts.append(
                f"{stage.name}: {run(stage, arguments.results / f'{stage.name}.log', arguments.patience)}\n"
            )
            (arguments.results / "summary.txt").write_text("".join(verdicts))
            print(f"== {verdicts[-1]}", end="", flush=True)
    print("", "".join(verdicts), sep="\n", end="")
    return any("FAILED" in verdict for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
