"""The trainer's part in the run's records: its launches, steps and notices."""

import numbers
import sys
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.errors import printable
from verl_opd.integration.cluster.worker_warnings import WorkerWarnings
from verl_opd.integration.rollout.prompt_filter import data_sets_of_whole_prompts
from verl_opd.releases import installed_versions
from verl_opd.runs.folder import PositionKL, RunFolder, Sample, Step
from verl_opd.runs.notices import WARNING
from verl_opd.runs.versioned import write_whole
from verl_opd.secrecy import hide_secrets

_PACKAGES = ("verl-opd", "verl", "torch", "transformers", "ray", "TransferQueue", "vllm", "sglang", "megatron-core")

_VerlTrainer: Any = object


class RecordKeeping(_VerlTrainer):
    """A mixin over verl's trainers."""

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        self._records = RunFolder(self.spec.evaluation_folder or self.spec.run_folder)
        self._activity = ""
        self._workers_warnings = WorkerWarnings(self.spec.launch_marker)
        self._data_warnings: list[str] = []  # held until the step is known

    def _init_dataloader(self) -> None:
        with data_sets_of_whole_prompts(self.config, self._data_warnings.append):
            super()._init_dataloader()

    def _load_checkpoint(self) -> None:
        super()._load_checkpoint()
        resume = self.spec.resume
        is_own = resume and resume.checkpoint.path.parent.resolve() == self._records.path.resolve()
        self._records.settle_held_step(self.global_steps if is_own else None)
        resolved: Any = OmegaConf.to_container(self.config, resolve=True)
        self._records.add_launch(self.global_steps, installed_versions(_PACKAGES), hide_secrets(resolved))
        for text in self._data_warnings:
            self.warn(text)

    def record_step(
        self, metrics: dict[str, Any], samples: list[Sample], by_position: PositionKL | None = None
    ) -> None:
        self.show_workers_warnings()
        self._records.add_step(Step(self.global_steps, _numeric(metrics), samples, by_position))

    def hold_step(self, metrics: dict[str, Any], samples: list[Sample], by_position: PositionKL | None) -> None:
        """verl saves a step, validates it, and only then logs it. A resume does not repeat a step that was saved."""
        self._records.hold_step(Step(self.global_steps, _numeric(metrics), samples, by_position))

    def drop_held_step(self) -> None:
        self._records.settle_held_step()

    def show_activity(self, text: str) -> None:
        if self.config.trainer.quiet and text != self._activity:
            self._activity = text
            write_whole(self._records.activity_path, text)

    def notify(self, text: str) -> None:
        """The file is for `trainer.quiet`, under which nothing that this process prints is shown."""
        print(f"verl-opd: {printable(text)}", file=sys.stderr, flush=True)
        self._records.add_notice(self.global_steps, text)

    def warn(self, text: str) -> None:
        self.notify(WARNING + text)

    def show_workers_warnings(self) -> None:
        for text in self._workers_warnings.take():
            self.warn(text)


def _numeric(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items() if isinstance(value, numbers.Real)}
