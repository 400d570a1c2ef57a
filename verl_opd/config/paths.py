"""A cluster's processes work in folders of their own, so a config's paths are tied to the launch's folder."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.code_files import names_function
from verl_opd.config.teachers import Teacher
from verl_opd.config.wording import as_literal

_INPUT_ENDINGS = ("path", "_dir", "_file", "_files")
_OUTPUTS = (
    "trainer.default_local_dir",
    "trainer.rollout_data_dir",
    "trainer.validation_data_dir",
    "global_profiler.save_path",
)


def is_rays_copy(folder: Path) -> bool:
    """Whether it lies in a job's `working_dir`, which Ray unpacks on each node and deletes afterwards."""
    return "working_dir_files" in folder.absolute().parts


def anchor_paths(config: DictConfig, teachers: Sequence[Teacher]) -> None:
    """Makes relative paths absolute. What names no file is left alone: it may be a model on the hub."""
    for key, path in list(_absolute_paths(config, teachers)):
        if OmegaConf.select(config, key) != path:
            OmegaConf.update(config, key, as_literal(path))


def anchor_paths_and_keep_links(config: DictConfig, teachers: Sequence[Teacher]) -> None:
    """For a config that is stored: a path that is made of `${...}` goes on following those keys."""
    typed, paths = dict(_leaves(OmegaConf.to_container(config))), dict(_absolute_paths(config, teachers))
    relative_links = []
    for key in paths.keys() & typed.keys():
        path = OmegaConf.select(config, key)
        if "${" not in typed[key] or path.startswith("file://"):
            OmegaConf.update(config, key, as_literal(paths[key]))
        elif path != paths[key] and not os.path.isabs(path):
            relative_links.append(key)
    # All get the folder in front. Each then loses it again if it starts with another key's path, in whatever order.
    in_folder = {key: f"{as_literal(os.getcwd())}/{typed[key]}" for key in relative_links}
    for key, path in in_folder.items():
        OmegaConf.update(config, key, path)
    for key, path in in_folder.items():
        OmegaConf.update(config, key, typed[key])
        if not os.path.isabs(OmegaConf.select(config, key)):
            OmegaConf.update(config, key, path)


def _absolute_paths(config: DictConfig, teachers: Sequence[Teacher]) -> Iterator[tuple[str, str]]:
    for key in _OUTPUTS:
        if folder := OmegaConf.select(config, key):
            yield key, os.path.abspath(folder)
    if is_rays_copy(Path.cwd()):  # every process starts in its own node's copy
        return
    # No worker reads their files.
    served = [each.setting("model_path") for each in teachers if each.url and not each.prompt_spec.has_teacher_template]
    for key, value in _leaves(OmegaConf.to_container(config, resolve=True)):
        if names_function(key) and (source := value.rpartition(":"))[0].endswith(".py"):
            yield key, f"{_anchored(source[0])}:{source[2]}"
        elif key.rstrip(".0123456789").endswith(_INPUT_ENDINGS) and not key.startswith(
            ("ray_kwargs", *served, *_OUTPUTS)
        ):
            scheme = "file://" if value.startswith("file://") else ""
            yield key, scheme + _anchored(value.removeprefix(scheme))


def _anchored(path: str) -> str:
    return os.path.join(os.getcwd(), path.removeprefix("./")) if os.path.exists(path) or glob.glob(path) else path


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(node, str):
        yield key, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{key}.{name}" if key else str(name))
