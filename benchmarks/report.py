"""Times `verl-opd report`, a quiet run's summary and a refresh of its progress bar, on short and long run folders.

    python benchmarks/report.py [--steps N [N ...]] [--rounds N] [--nan]

The folders are made in a temporary directory; 10,000 steps take 0.8 GB. Each step has 100 metrics, two answers of 2,048
tokens and KL by position. Every 20th has a validation with four answers, and three resumes go back over steps. The
samples have only the fields that every release writes. `--nan` puts a NaN in each line, which the fast parser refuses.
"""

import argparse
import io
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, redirect_stderr
from pathlib import Path

_TOKENS = 2048
_VALIDATION_PERIOD = 20
_WORDS = [" the", " of", " answer", " therefore", " 12", "\n\n", " \\frac", "{", "}", " =", " x", " équation", " 数"]
_TRAINING_METRICS = [
    *("actor/loss", "actor/distillation/loss", "actor/distillation/truncated_share", "actor/entropy"),
    *("actor/grad_norm", "critic/score/mean", "response_length/mean"),
    *(f"timing_per_token_ms/other_{number}" for number in range(91)),
]
_VALIDATION_METRICS = ["val-core/math/acc/mean@1", "val-aux/math/reward/mean@1", "val-aux/teacher_kl"]
_REPORT = "from verl_opd.cli.main import main; assert not main(['report', sys.argv[1]])"
# Most of its memory is torch and verl, which a launch has imported anyway.
_SUMMARY = "from verl_opd.integration.launch.console import RunFolder, summary; summary(RunFolder(sys.argv[1]))"


class _Writer:
    """Writes the lines itself, and encodes the answers once, so that a long folder takes seconds to make."""

    def __init__(self, folder: Path, nan: bool) -> None:
        self._folder, self._random = folder, random.Random(0)
        self._training, self._validation = self._samples("train", 2, nan), self._samples("val", 4, nan)
        folder.mkdir()

    def _samples(self, split: str, count: int, nan: bool) -> str:
        samples = []
        for number in range(count):
            disagreement = [round(self._random.gauss(0.2, 1), 3) for _ in range(_TOKENS)]
            disagreement[-1] = math.nan if nan else 0.0
            prompt = f"user\n{f'Question {number}. ' * 40}\nassistant\n"
            tokens = self._random.choices(_WORDS, k=_TOKENS)
            samples.append(dict(split=split, prompt=prompt, tokens=tokens, disagreement=disagreement, reward=1.0))
        return json.dumps(samples)

    def _append(self, name: str, line: str) -> None:
        with open(self._folder / name, "a") as file:
            file.write(line + "\n")

    def _line(self, step: int, metrics: dict[str, float], samples: str, by_position: object) -> None:
        start = json.dumps({"version": 1, "step": step, "metrics": metrics})[:-1]
        self._append("steps.jsonl", f'{start}, "samples": {samples}, "position_kl": {json.dumps(by_position)}}}')

    def launch(self, step: int) -> None:
        config = {f"setting_{number}": "a value" for number in range(1000)}
        self._append("launches.jsonl", json.dumps(dict(version=1, time="", step=step, versions={}, config=config)))

    def validate(self, step: int) -> None:
        self._line(step, {name: self._random.random() for name in _VALIDATION_METRICS}, self._validation, None)

    def train(self, step: int) -> None:
        metrics = {name: self._random.random() for name in _TRAINING_METRICS}
        metrics |= {"training/gradient_steps": 4.0 * step, "training/tokens": 1e5 * step}
        by_position = {"starts": list(range(0, _TOKENS, 64)), "kl": [self._random.random() for _ in range(32)]}
        self._line(step, metrics, self._training, by_position)

    def run(self, steps: int) -> None:
        for quarter in range(4):
            resumed_from = max(0, steps * quarter // 4 - 15)
            self.launch(resumed_from)
            self.validate(resumed_from)
            for step in range(resumed_from + 1, steps * (quarter + 1) // 4 + 1):
                if step % _VALIDATION_PERIOD == 0:
                    self.validate(step)
                self.train(step)


def _process(code: str, folder: Path) -> tuple[float, ...]:
    """Wall seconds, CPU seconds and peak MiB of a whole new process."""
    measured = f"import sys, time, peak_memory; {code}; print(time.process_time(), peak_memory.peak_mib())"
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", measured, str(folder)], cwd=Path(__file__).parent)
    return time.perf_counter() - start, *map(float, output.splitlines()[-1].split())


def _milliseconds(action: Callable[[], None]) -> tuple[float, ...]:
    wall, cpu = time.perf_counter(), time.process_time()
    action()
    return 1e3 * (time.perf_counter() - wall), 1e3 * (time.process_time() - cpu)


def _refreshes(writer: _Writer, folder: Path, steps: int) -> tuple[list[tuple[float, ...]], ...]:
    """The first refresh after each of many resumes, and the second. Each finds one new step."""
    from verl_opd.integration.launch.console import ProgressBar
    from verl_opd.runs.folder import RunFolder

    first, later = [], []
    with redirect_stderr(io.StringIO()):
        for _ in range(50):
            with closing(ProgressBar(RunFolder(folder), 2 * steps)) as bar:
                writer.launch(steps)
                writer.train(steps + 1)
                first.append(_milliseconds(bar.refresh))
                writer.train(steps + 2)
                later.append(_milliseconds(bar.refresh))
    return first, later


def _print(what: str, rounds: list[tuple[float, ...]], unit: str) -> None:
    wall, cpu, *peak = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"  {what:28} {wall:6.2f} {unit:2} wall {cpu:6.2f} {unit:2} CPU", *(f"{mib:5.0f} MiB" for mib in peak))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nan", action="store_true")
    arguments = parser.parse_args()
    for steps in arguments.steps:
        with tempfile.TemporaryDirectory() as directory:
            folder = Path(directory) / "run"
            writer = _Writer(folder, arguments.nan)
            writer.run(steps)
            print(f"{steps:,} steps, {(folder / 'steps.jsonl').stat().st_size / 1e6:,.0f} MB")
            for what, code in (("verl-opd report", _REPORT), ("summary, with its report", _SUMMARY)):
                _print(what, [_process(code, folder) for _ in range(arguments.rounds)], "s")
            first, later = _refreshes(writer, folder, steps)
            _print("first refresh after a resume", first, "ms")
            _print("later refresh", later, "ms")


if __name__ == "__main__":
    main()
