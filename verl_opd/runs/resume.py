"""What a checkpoint's files say about it, and which checkpoint of a folder a launch goes on from."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from verl_opd.runs.checkpoints import CheckpointLedger
from verl_opd.runs.damage import first_damaged, megatron_files, queue_files
from verl_opd.runs.folder import Launch, RunFolder
from verl_opd.runs.pickles import class_unknown_to_torch
from verl_opd.runs.scores import select
from verl_opd.runs.states import RunState
from verl_opd.runs.versioned import Damaged, read_versioned, write_versioned

_NAME = re.compile(r".*global_step_(\d+)")
# By their names in verl's `load_contents`.
_FSDP_SHARDS = {"model": "model", "optimizer": "optim", "extra": "extra_state"}
_MEGATRON_ENTRIES = {"model": "model", "optimizer": "optimizer", "extra": "rng_state"}


@dataclass(frozen=True)
class Origin:
    """The launch that wrote a checkpoint."""

    config: dict[str, Any]
    prompts: int | None = None  # in its training set, after filtering

    def save(self, checkpoint: Path) -> None:
        write_versioned(checkpoint / "opd_origin.json", asdict(self))


@dataclass(frozen=True)
class Parts:
    """What a launch loads from a checkpoint."""

    actor: Collection[str] = ("model", "optimizer", "extra")  # verl's `load_contents`
    critic: Collection[str] | None = None
    averaged_teachers: Collection[str] = ()
    queue: bool = False


@dataclass(frozen=True)
class _Engine:
    """The folder of the actor or of the critic."""

    path: Path

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """Each engine writes its own after its shards."""
        for name, key in (("fsdp_config.json", "FSDP_version"), ("ckpt_contents.json", "contents")):
            with suppress(OSError, ValueError, TypeError):
                if {key, "world_size"} <= (manifest := dict(json.loads((self.path / name).read_bytes()))).keys():
                    return manifest
        return {}

    @property
    def strategy(self) -> str:
        return {1: "fsdp", 2: "fsdp2"}.get(self.manifest.get("FSDP_version", 0), "megatron")

    def shards(self, kind: str) -> list[Path]:
        ranks = self.manifest["world_size"]
        return [self.path / f"{kind}_world_size_{ranks}_rank_{rank}.pt" for rank in range(ranks)]

    def files(self, contents: Collection[str]) -> Iterator[Path]:
        for content in sorted({"model", *contents} & _FSDP_SHARDS.keys()):
            if self.strategy != "megatron":
                yield from self.shards(_FSDP_SHARDS[content])
            elif entry := self.manifest["contents"].get(_MEGATRON_ENTRIES[content]):
                yield from megatron_files(self.path / entry["path"])
            else:
                yield self.path / content


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @staticmethod
    def is_named_like_one(path: Path) -> bool:
        return bool(_NAME.fullmatch(path.name))

    @property
    def step(self) -> int:
        return int(self.path.name.rpartition("_")[2])

    @property
    def actor(self) -> Path:
        return self.path / "actor"

    @cached_property
    def _engine(self) -> _Engine:
        return _Engine(self.actor)

    @property
    def strategy(self) -> str:
        return self._engine.strategy

    @property
    def ranks(self) -> int:
        return int(self._engine.manifest["world_size"])

    @property
    def student(self) -> Path | None:
        """The copy that transformers loads."""
        return next((weights.parent for weights in self.actor.glob("**/huggingface/model*.safetensors")), None)

    def flaw(self, parts: Parts, needs_data_state: bool = True) -> str | None:
        """Why `parts` cannot be loaded. Without `needs_data_state`, the data's state and the queue may be absent."""
        if not self._engine.manifest:
            return "was not written to its end"
        try:
            RunState().load(self.path)
            origin = self.origin()
        except Damaged as error:
            return f"cannot be read: {str(error).removesuffix('.')}"
        if file := first_damaged(self._files(parts, origin.config if origin else {}, needs_data_state)):
            return f"{'has a cut or damaged' if file.is_file() else 'has no'} {file.relative_to(self.path)}"
        return None

    def _files(self, parts: Parts, config: dict[str, Any], needs_data_state: bool) -> Iterator[Path]:
        """A part that its run never had is no damage. The guards refuse a launch that adds one."""
        yield from self._engine.files(parts.actor)
        if needs_data_state or (self.path / "data.pt").exists():
            yield self.path / "data.pt"
        for name in parts.averaged_teachers:
            shards = self._engine.shards(f"ema_{name}")
            if select(config, f"distillation.teacher_models.{name}.ema") is not None or any(map(Path.exists, shards)):
                yield from shards
        critic, enabled = _Engine(self.path / "critic"), select(config, "critic.enable")
        had_critic = select(config, "algorithm.adv_estimator") == "gae" if enabled is None else enabled
        if parts.critic is not None and (had_critic or critic.path.exists()):
            manifest = "ckpt_contents.json" if self.strategy == "megatron" else "fsdp_config.json"
            yield from critic.files(parts.critic) if critic.manifest else [critic.path / manifest]
        queue, had_queue = self.path / "transfer_queue", "async" in str(select(config, "trainer.v1.trainer_mode"))
        if parts.queue and ((had_queue and needs_data_state) or queue.exists()):
            yield from queue_files(queue)

    def class_unknown_to_torch(self) -> str | None:
        """FSDP's shards hold torch's private classes, which change from one release to the next."""
        if self.strategy == "megatron":
            return None
        with suppress(Exception):  # only what is certain is held against a checkpoint
            return class_unknown_to_torch(self._engine.shards("model")[0])
        return None

    def origin(self) -> Origin | None:
        """A checkpoint without a file for it goes by its run's launches. One of stock verl has neither."""
        cost = "a resume is then compared with the run's launches.jsonl"
        if origin := read_versioned(self.path / "opd_origin.json", Origin, cost):
            return origin
        return Origin(launch.config) if (launch := self.launch()) else None

    def launch(self) -> Launch | None:
        earlier = [launch for launch in RunFolder(self.path.parent).launches() if launch.step < self.step]
        return earlier[-1] if earlier else None


def checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Whoever wrote them, and the highest step first. Pruning leaves folders with no actor, which do not count."""
    found = [Checkpoint(path) for path in folder.glob("global_step_*") if Checkpoint.is_named_like_one(path)]
    return sorted((each for each in found if each.actor.exists()), key=lambda each: -each.step)


def finished_checkpoints(ledger: CheckpointLedger) -> list[Checkpoint]:
    """Those that the folder's run finished writing, the last one written first."""
    steps, tracked = ledger.steps, ledger.tracked
    if tracked is not None and tracked not in steps:  # verl notes a save just before the ledger does
        steps.append(tracked)
    finished = [Checkpoint(ledger.path(step)) for step in reversed(steps)]
    if not ledger.exists:  # stock verl's folder, or checkpoints that were copied in
        finished += [
            each
            for each in checkpoints_in(ledger.folder)
            if (each.step < tracked if tracked is not None else (each.path / "data.pt").exists())
        ]
    return [each for each in finished if each.actor.exists()]


def newest_whole(folder: Path, parts: Parts) -> tuple[Checkpoint | None, list[str]]:
    """Also says what is wrong with each of the newer ones."""
    flaws: list[str] = []
    for checkpoint in finished_checkpoints(CheckpointLedger(folder)):
        if not (flaw := checkpoint.flaw(parts)):
            return checkpoint, flaws
        flaws.append(f"{checkpoint.path} {flaw}")
    return None, flaws
