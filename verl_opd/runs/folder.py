"""The files that a run keeps beside its checkpoints: how they are written and read back."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from verl_opd.errors import UserError
from verl_opd.runs.json_lines import append_line, read_lines

FORMAT_VERSION = 1
# A sample with no `length` was stored as its first tokens, up to this many.
_CUT_WITHOUT_LENGTH = 2048


@dataclass(frozen=True)
class Sample:
    """One answer, token by token. Of a long one, `tokens` and `disagreement` hold the start and then the end."""

    split: str  # "train", "given" or "val"
    prompt: str
    tokens: list[str]
    # log student - log teacher for each token; None where it was not scored (an observation, a run with no teacher).
    disagreement: list[float | None]
    reward: float | None
    length: int | None = None  # of the whole answer
    gap_at: int | None = None  # the index in `tokens` before which the middle was left out
    mean_disagreement: float | None = None  # over the finite values of the whole answer

    @property
    def known_length(self) -> int | None:
        """None if the answer may have gone on after `tokens`."""
        if self.length is not None:
            return self.length
        return None if len(self.tokens) == _CUT_WITHOUT_LENGTH else len(self.tokens)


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

    def samples_by_prompt(self, split: str) -> dict[str, Sample]:
        return {sample.prompt: sample for sample in self.samples if sample.split == split}


@dataclass(frozen=True)
class Launch:
    """One start or resume."""

    time: str
    step: int  # the steps already done
    versions: dict[str, str]
    config: dict[str, Any]


class RunFolder:
    """Its records only ever grow, so a resume loses nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    @property
    def launches_path(self) -> Path:
        return self.path / "launches.jsonl"

    @property
    def steps_path(self) -> Path:
        return self.path / "steps.jsonl"

    @property
    def notices_path(self) -> Path:
        return self.path / "notices.jsonl"

    @property
    def activity_path(self) -> Path:
        """One line for the progress bar, which deletes it. Nothing else reads it."""
        return self.path / ".activity"

    @property
    def _held_step_path(self) -> Path:
        return self.path / ".held_step.jsonl"

    def add_launch(self, step: int, versions: dict[str, str], config: dict[str, Any]) -> None:
        append_line(self.launches_path, {"version": FORMAT_VERSION, **asdict(Launch(_now(), step, versions, config))})

    def add_notice(self, step: int, text: str) -> None:
        append_line(self.notices_path, {"version": FORMAT_VERSION, "time": _now(), "step": step, "text": text})

    def add_step(self, step: Step) -> None:
        append_line(self.steps_path, _record_of(step))

    def hold_step(self, step: Step) -> None:
        """Keeps what is known of a step that is being saved, in case the run is killed before it is recorded."""
        self.settle_held_step()
        append_line(self._held_step_path, _record_of(step))

    def settle_held_step(self, resumed_step: int | None = None) -> None:
        """Records the held step if the run goes on from it, and otherwise drops it."""
        for step in map(parse_step, _records(self._held_step_path)):
            if step.step == resumed_step:
                self.add_step(step)
        self._held_step_path.unlink(missing_ok=True)

    def launches(self) -> list[Launch]:
        return [Launch(**record) for record in _records(self.launches_path)]

    def steps(self) -> list[Step]:
        """The history of the latest weights, in order: steps that a resume went back over are left out.

        This holds every token of every step. For a run of any length, use `outline.Outline`.
        """
        history: list[Step] = []
        for step in map(parse_step, _records(self.steps_path)):
            while history and history[-1].step > step.step:
                history.pop()
            if history and history[-1].step == step.step:
                step = merged(history.pop(), step)
            history.append(step)
        return history


def _record_of(step: Step) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "step": step.step,
        # JSON has no NaN or infinity; float() reads their names back.
        "metrics": {name: value if math.isfinite(value) else str(value) for name, value in step.metrics.items()},
        "samples": [vars(sample) for sample in step.samples],  # asdict would copy every token
        "position_kl": step.position_kl and vars(step.position_kl),
    }


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _records(path: Path) -> Iterator[dict[str, Any]]:
    return (record for _, line in read_lines(path) if (record := parse_record(line, path)) is not None)


def parse_record(line: bytes, path: Path) -> dict[str, Any] | None:
    """None for half a line, from a killed run or one that is writing now."""
    try:
        record: dict[str, Any] = json.loads(line)
    except ValueError:
        return None
    check_format_version(record.pop("version", None) if isinstance(record, dict) else None, path)
    return record


def parse_step(record: dict[str, Any]) -> Step:
    return Step(
        step=record["step"],
        metrics={name: float(value) for name, value in record["metrics"].items()},
        samples=[Sample(**sample) for sample in record["samples"]],
        position_kl=record["position_kl"] and PositionKL(**record["position_kl"]),
    )


def merged(earlier: Step, later: Step) -> Step:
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
