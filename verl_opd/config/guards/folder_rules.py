"""Refuses a run folder that cannot be used, and settings under which checkpoints would be lost."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of
from verl_opd.config.guards.experiment_rules import to_start_anew
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import ACTOR, Caution, Findings, Note, Refusal
from verl_opd.config.paths import is_rays_copy
from verl_opd.errors import UserError
from verl_opd.runs.history import EARLIER_FOLDER, in_the_way
from verl_opd.runs.lock import in_use_message, is_in_use

_RUINOUS_LR = 0.1  # Adam moves every weight by about the rate, and most are smaller than this


def folder_can_be_used(config: DictConfig, facts: Facts) -> Findings:
    folder = Path(config.trainer.default_local_dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        yield facts.refusal_at_launch(
            f"trainer.default_local_dir={folder} cannot be written. Set it to another folder."
        )
    if is_rays_copy(folder):
        yield Refusal(
            f"trainer.default_local_dir={folder} lies in the job's working_dir, which Ray deletes afterwards. "
            "Set it to an absolute path that all nodes share."
        )
    if not config.trainer.val_only and is_in_use(folder):
        yield facts.refusal_at_launch(in_use_message(folder))


def earlier_checkpoints_can_move(config: DictConfig, facts: Facts) -> Findings:
    folder = Path(config.trainer.default_local_dir)
    if config.trainer.val_only or (config.trainer.resume_mode == "resume_path" and not facts.checkpoint):
        return
    try:
        moving = [each.path for each in in_the_way(folder, facts.checkpoint)]
    except UserError:  # the search for the checkpoint has refused the ledger
        return
    if not moving:
        return
    # The run would then save other weights at that path, and the same command would read those.
    for key, value, path in _inputs_in(moving, config):
        yield Refusal(
            f"{key}={value} lies in {path}, which this launch would move to {EARLIER_FOLDER}/ to make room for its own "
            f"checkpoints. Copy it elsewhere; or use another folder, with "
            f"{to_start_anew(facts, keeps_resume_path=True)}"
        )
    names = moving[0].name if len(moving) == 1 else f"{len(moving)} checkpoints, {moving[0].name} to {moving[-1].name},"
    earlier = folder / EARLIER_FOLDER
    size = _bytes_in([*moving, earlier]) / 2**30
    yield Note("moves", f"{names} to {earlier}, which then holds {size:,.1f} GiB until you delete it")


def _inputs_in(checkpoints: list[Path], config: DictConfig) -> Iterator[tuple[str, str, Path]]:
    """A key that repeats another one through `${...}` is left out."""
    tree: Any = OmegaConf.to_container(config, resolve=True)
    seen = set()
    for key, values in sorted(settings_of(tree), key=lambda setting: len(setting[0])):
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, str) or value in seen or key == "trainer.resume_from_path" or "\0" in value:
                continue
            seen.add(value)
            path = os.path.expanduser(value.removeprefix("file://"))
            ways = {Path(os.path.abspath(path)), Path(os.path.realpath(path))}
            for each in checkpoints:
                if any(way.is_relative_to(each.parent.resolve() / each.name) for way in ways):
                    yield key, value, each


def _bytes_in(folders: list[Path]) -> int:
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        with suppress(OSError):  # a live run may be deleting it
            total += path.lstat().st_size
    return total


def best_checkpoints_can_be_kept(config: DictConfig, facts: Facts) -> Findings:
    trainer, keep = config.trainer, config.trainer.keep_best
    if bool(keep.count) != bool(keep.metric):
        yield Refusal("trainer.keep_best.count and trainer.keep_best.metric work only together. Set both, or neither.")
    if not keep.count:
        return
    if trainer.test_freq <= 0:
        yield Refusal(
            "trainer.keep_best chooses by validation, but trainer.test_freq turns it off. Set trainer.test_freq=20."
        )
    if trainer.max_actor_ckpt_to_keep:
        yield Refusal(
            "trainer.max_actor_ckpt_to_keep would delete what trainer.keep_best keeps. "
            "Set trainer.max_actor_ckpt_to_keep=null."
        )


def training_leaves_a_student(config: DictConfig, facts: Facts) -> Findings:
    if config.trainer.val_only:
        return
    if config.trainer.save_freq <= 0:
        yield Caution(
            f"trainer.save_freq={config.trainer.save_freq} saves nothing, unless the run stops early. "
            "Any value above 0 saves the last step too."
        )
    if (lr := config.actor_rollout_ref.actor.optim.lr) >= _RUINOUS_LR:
        yield Caution(f"{ACTOR}.optim.lr={lr:g} is likely to ruin the student in one update. Try 1e-5.")


RULES = (folder_can_be_used, earlier_checkpoints_can_move, best_checkpoints_can_be_kept, training_leaves_a_student)
