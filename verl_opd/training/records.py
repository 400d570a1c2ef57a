"""What a run writes down and says: its launches, steps and notices."""

import numbers
import sys
from collections.abc import Sequence

from verl_opd.errors import printable
from verl_opd.releases import installed_versions
from verl_opd.runs.folder import PositionKL, RunFolder, Sample, Step
from verl_opd.runs.notices import WARNING
from verl_opd.runs.resume import Checkpoint
from verl_opd.runs.versioned import write_whole
from verl_opd.secrecy import hide_secrets
from verl_opd.training.host import Loop, Metrics

_PACKAGES = ("verl-opd", "verl", "torch", "transformers", "ray", "TransferQueue", "vllm", "sglang", "megatron-core")


class Records:
    def __init__(self, folder: RunFolder, loop: Loop, is_quiet: bool) -> None:
        self._folder, self._loop, self._is_quiet = folder, loop, is_quiet
        self._activity = ""
        self._learnt: Step | None = None  # a step that the host has not logged yet

    def add_launch(self, resumed: Checkpoint | None) -> None:
        goes_on_here = resumed and resumed.path.parent.resolve() == self._folder.path.resolve()
        self._folder.settle_held_step(self._loop.step if goes_on_here else None)
        config = hide_secrets(self._loop.resolved_config())
        self._folder.add_launch(self._loop.step, installed_versions(_PACKAGES), config)

    def add_step(self, metrics: Metrics, samples: Sequence[Sample] = (), by_position: PositionKL | None = None) -> None:
        self.show_workers_warnings()
        self._folder.add_step(Step(self._loop.step, _numeric(metrics), list(samples), by_position))

    def note_learnt_step(self, metrics: Metrics, samples: list[Sample], by_position: PositionKL | None) -> None:
        self._learnt = Step(self._loop.step, _numeric(metrics), samples, by_position)

    def hold_learnt_step(self) -> None:
        """verl saves a step, validates it, and only then logs it. A resume does not repeat a step that was saved."""
        if self._learnt:
            self._folder.hold_step(self._learnt)

    def add_learnt_step(self, metrics: Metrics) -> None:
        assert self._learnt, "The host has logged a step that it never took."
        self.add_step(metrics, self._learnt.samples, self._learnt.position_kl)
        self._learnt = None
        self._folder.settle_held_step()

    def show_activity(self, text: str) -> None:
        if self._is_quiet and text != self._activity:
            self._activity = text
            write_whole(self._folder.activity_path, text)

    def notify(self, text: str) -> None:
        """The file is for `trainer.quiet`, under which nothing that this process prints is shown."""
        print(f"verl-opd: {printable(text)}", file=sys.stderr, flush=True)
        self._folder.add_notice(self._loop.step, text)

    def warn(self, text: str) -> None:
        self.notify(WARNING + text)

    def show_workers_warnings(self) -> None:
        for text in self._loop.take_workers_warnings():
            self.warn(text)


def _numeric(metrics: Metrics) -> Metrics:
    """verl also logs tables."""
    return {name: float(value) for name, value in metrics.items() if isinstance(value, numbers.Real)}
