"""The files that a run keeps beside its checkpoints: how they are written and read back."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Sample:
    """One answer, token by token."""

    split: str  # "train" or "val"
    prompt: str
    tokens: list[str]
    # log student - log teacher for each token; None where it was not scored (an observation, a run with no teacher).
    disagreement: list[float | None]
    reward: float | None


@dataclass(frozen=True)
class PositionKL:
    """The mean sampled reverse KL of one step, in bins of response positions."""

    starts: list[int]  # the first position of each bin
    kl: list[float]


@dataclass(frozen=True)
class Step:
    """What was logged at one policy iteration. Step 0 is the validation before training."""

    step: int
    metrics: dict[str, float]
    samples: list[Sample]
    position_kl: PositionKL | None = None


@dataclass(frozen=True)
class Launch:
    """One start or resume."""

    time: str
    step: int  # the steps already done
    versions: dict[str, str]
    config: dict[str, Any]


class RunFolder:
    """`launches.jsonl` and `steps.jsonl` only ever grow, so a resume loses nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def add_launch(self, step: int, versions: dict[str, str], config: dict[str, Any]) -> None:
        time = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._append("launches.jsonl", asdict(Launch(time, step, versions, config)))

    def add_step(self, step: Step) -> None:
        # JSON has no NaN or infinity; float() reads their names back.
        metrics = {name: value if math.isfinite(value) else str(value) for name, value in step.metrics.items()}
        self._append("steps.jsonl", asdict(step) | {"metrics": metrics})

    def launches(self) -> list[Launch]:
        return [Launch(**record) for record in self._read("launches.jsonl")]

    def steps(self) -> list[Step]:
        """The history of the latest weights, in order: steps that a resume went back over are left out."""
        history: list[Step] = []
        for record in self._read("steps.jsonl"):
            step = Step(
                step=record["step"],
                metrics={name: float(value) for name, value in record["metrics"].items()},
                samples=[Sample(**sample) for sample in record["samples"]],
                position_kl=record["position_kl"] and PositionKL(**record["position_kl"]),
            )
            while history and history[-1].step > step.step:
                history.pop()
            if history and history[-1].step == step.step:
                step = _merged(history.pop(), step)
            history.append(step)
        return history

    def _append(self, name: str, record: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / name, "a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a killed run left half a line
                    file.write(b"\n")
            file.write(json.dumps({"version": FORMAT_VERSION, **record}).encode() + b"\n")

    def _read(self, name: str) -> Iterator[dict[str, Any]]:
        path = self.path / name
        if not path.exists():
            return
        with open(path, "rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:  # half a line, from a killed run or one that is writing now
                    continue
                check_format_version(record.pop("version", None) if isinstance(record, dict) else None, path)
                yield record


def _merged(earlier: Step, later: Step) -> Step:
    """A resume validates the step that it starts from again; that step's training figures still hold."""
    replaced = {sample.split for sample in later.samples}
    samples = [sample for sample in earlier.samples if sample.split not in replaced] + later.samples
    return Step(later.step, earlier.metrics | later.metrics, samples, later.position_kl or earlier.position_kl)


def check_format_version(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this verl-opd reads version {FORMAT_VERSION}. "
            "Upgrade verl-opd, or choose another folder."
        )
