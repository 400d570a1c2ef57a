"""Which checkpoint of a run is exported, and where its student's files are."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from verl_opd.config.comparable_scores import best_first, conditions_of
from verl_opd.config.spec import keep_best_of
from verl_opd.errors import UserError
from verl_opd.models.adapters import USUAL_PLACES, adapter_file
from verl_opd.runs.checkpoints import CheckpointLedger, Entry
from verl_opd.runs.resume import Checkpoint, finished_checkpoints
from verl_opd.runs.scores import select
from verl_opd.runs.snapshot import Snapshot


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint
    config: dict[str, Any]  # that trained it, resolved
    validation: Entry
    chosen_by: str | None  # the metric for which it was picked, or for which the run kept it
    reason: str


@dataclass(frozen=True)
class SavedStudent:
    checkpoint: Checkpoint
    folder: Path  # with the config and the tokenizer
    has_weights: bool
    adapter: Path | None
    snapshot: Snapshot

    def require_unchanged(self) -> None:
        listed = finished_checkpoints(CheckpointLedger(self.checkpoint.path.parent))
        if self.checkpoint not in listed or not self.snapshot.is_current():
            raise UserError(f"{self.checkpoint.path} was deleted or replaced while it was read. Export again.")


def choose(run: Path, step: int | None) -> Choice:
    ledger = CheckpointLedger(run)
    checkpoints = {each.step: each for each in finished_checkpoints(ledger)}
    if not checkpoints:
        raise UserError(f"{run} holds no finished checkpoint. {_what_to_pass(run)}")
    if step is not None and step not in checkpoints:
        steps = ", ".join(map(str, sorted(checkpoints)))
        raise UserError(f"{run} has no checkpoint of step {step}. Choose --step from {steps}.")
    last = next(iter(checkpoints))
    metric, ranked = _ranking(ledger, checkpoints[last])
    if step is not None:
        reason, chosen_by = "as asked", metric if step in ranked and step != last else None
    elif ranked:
        step, reason, chosen_by = ranked[0], f"the best by {metric}", metric
    else:
        step, reason, chosen_by = last, "the last one", None
    validation = next((entry for entry in ledger.entries if entry.step == step), Entry(step))
    return Choice(checkpoints[step], _config_of(checkpoints[step]), validation, chosen_by, reason)


def _what_to_pass(run: Path) -> str:
    if Checkpoint.is_named_like_one(run):
        return f"Pass {run.parent} with --step {Checkpoint(run).step}."
    inside = sorted(path.parent for pattern in ("*", "*/*") for path in run.glob(f"{pattern}/global_step_*"))
    example = f", such as {inside[0]}" if inside else ""
    return f"Pass the trainer.default_local_dir of a run that has saved one{example}."


def _config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    if not (origin := checkpoint.origin()):
        raise UserError(
            f"{checkpoint.path} has no opd_origin.json, and its run no launches.jsonl, so nothing says how it was "
            "trained. Restore one of them. For a run of plain verl, use `python -m verl.model_merger`."
        )
    return origin.config


def _ranking(ledger: CheckpointLedger, last: Checkpoint) -> tuple[str | None, list[int]]:
    """As `keep_best` ranks them, under the conditions of the latest validation."""
    asked = {"count": None, "metric": None, "mode": "auto"} | (select(_config_of(last), "trainer.keep_best") or {})
    if not (keep := keep_best_of(OmegaConf.create({"trainer": {"keep_best": asked}}))):
        return None, []
    scored = [each for each in ledger.entries if keep.metric in each.metrics and ledger.path(each.step).exists()]
    if not scored:
        return None, []
    now = scored[-1].conditions or conditions_of(_config_of(Checkpoint(ledger.path(scored[-1].step))))
    return keep.metric, [entry.step for entry in best_first(ledger, keep, now)]


def saved_student(checkpoint: Checkpoint) -> SavedStudent:
    actor = checkpoint.actor
    folder = checkpoint.student or next(actor.glob("**/huggingface"), actor / "huggingface")
    snapshot = Snapshot.of(folder)
    places = [folder / name for name in USUAL_PLACES if name]
    adapter = next((place for place in places if place.is_dir() and adapter_file(str(place))), None)
    if not (checkpoint.student or adapter):
        backend = "megatron" if checkpoint.strategy == "megatron" else "fsdp"
        merger = ["merge", "--backend", backend, "--local_dir", str(actor), "--target_dir", str(folder)]
        raise UserError(
            f"{checkpoint.path} has no weights that transformers loads: it was saved without hf_model. Choose another "
            f"--step, or convert it first, which rounds it to bf16: python -m verl.model_merger {shlex.join(merger)}"
        )
    return SavedStudent(checkpoint, folder, bool(checkpoint.student), adapter, snapshot)
