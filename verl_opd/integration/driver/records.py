"""The trainer's part in the run folder: launches, steps, checkpoints and which of them to keep."""

import copy
import numbers
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf

from verl_opd.config.spec import RunSpec
from verl_opd.errors import UserError
from verl_opd.runs.checkpoints import CheckpointLedger, Progress
from verl_opd.runs.folder import PositionKL, RunFolder, Sample, Step

_PACKAGES = ("verl-opd", "verl", "torch", "transformers", "ray", "TransferQueue", "vllm", "sglang", "megatron-core")


class RecordKeeping:
    """A mixin over verl's trainers. Their checkpoint callback would not do: it fires before validation."""

    config: DictConfig
    spec: RunSpec
    global_steps: int
    trainer_mode: str
    train_dataloader: Any

    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self._run_folder = RunFolder(self.spec.run_folder)
        self._ledger = CheckpointLedger(self.spec.run_folder)
        self.progress = Progress()
        self._loader_before_step: Any = None
        self._gradient_steps_before_step = 0

    def _load_checkpoint(self) -> None:
        trainer = self.config.trainer
        self._ledger.repair_tracker()
        super()._load_checkpoint()  # type: ignore[misc]
        resumed = Path(trainer.resume_from_path) if trainer.resume_mode == "resume_path" else None
        own = self._ledger.path(self.global_steps)
        self.progress = Progress.load(resumed or own) if self.global_steps else Progress()
        if trainer.val_only:
            return
        if not self.global_steps or (resumed or own).resolve() != own.resolve():
            self._ledger.disown_all()
        resolved: Any = OmegaConf.to_container(self.config, resolve=True)
        self._run_folder.add_launch(self.global_steps, _versions(), resolved)
        OmegaConf.save(self.config, self._run_folder.path / "config.yaml", resolve=True)

    def _reissue_inflight_prompts(self, partition_id: str = "train") -> int:
        """Also the finished ones: their saved scores may come from a teacher that was failing, or from another k."""
        saved = (tq.kv_list(partition_id) or {}).get(partition_id, {})
        if prompts := {key: tag | {"status": "pending"} for key, tag in saved.items() if tag.get("is_prompt")}:
            tq.kv_batch_put(keys=list(prompts), partition_id=partition_id, tags=list(prompts.values()))
        return super()._reissue_inflight_prompts(partition_id)  # type: ignore[misc]

    def _save_checkpoint(self) -> None:
        self.progress.save(self._ledger.path(self.global_steps))
        super()._save_checkpoint()  # type: ignore[misc]
        self._ledger.add(self.global_steps)

    def on_step_begin(self) -> None:
        self._gradient_steps_before_step = self.progress.gradient_steps
        if self.trainer_mode == "sync":  # the async modes save the prompts in flight instead
            self._loader_before_step = copy.deepcopy(self.train_dataloader.state_dict())
        super().on_step_begin()  # type: ignore[misc]

    def save_before_stopping(self, steps_done: int) -> str:
        """Saves the weights of the last whole step, so that a resume repeats the step that failed. Says where."""
        mid_step, self.global_steps = steps_done < self.global_steps, steps_done
        saved = f"Step {steps_done} is saved in {self._ledger.path(steps_done)}"
        if self._ledger.latest != steps_done:
            self._save_checkpoint()
            if mid_step and self._loader_before_step:
                torch.save(self._loader_before_step, self._ledger.path(steps_done) / "data.pt")
            if mid_step and (updates := self.progress.gradient_steps - self._gradient_steps_before_step):
                saved += f", with the {updates} update(s) that step {steps_done + 1} had made before it failed"
        return saved

    def record_step(
        self, metrics: dict[str, Any], samples: list[Sample], by_position: PositionKL | None = None
    ) -> None:
        if not self.config.trainer.val_only:
            numeric = {name: float(value) for name, value in metrics.items() if isinstance(value, numbers.Real)}
            self._run_folder.add_step(Step(self.global_steps, numeric, samples, by_position))

    def record_validation(self, metrics: dict[str, Any], samples: list[Sample]) -> None:
        self.record_step(metrics, samples)
        keep = self.spec.keep_best
        if self.config.trainer.val_only:
            return
        self._ledger.note_validation(self.global_steps, metrics)
        if keep:
            if keep.metric not in metrics:
                raise UserError(
                    f"trainer.keep_best.metric={keep.metric} is not a validation metric of this run. "
                    f"Choose from {', '.join(sorted(metrics))}."
                )
            self._ledger.keep_only(self._ledger.best(keep.metric, keep.count, keep.lowest))


def _versions() -> dict[str, str]:
    return {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
