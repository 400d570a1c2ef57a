"""Adds the groups `algorithm=`, `hardware=` and `recipe=` to verl's config.

Hydra imports this in every application, verl or not, so it imports neither verl nor torch.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.plugins.config_source import ConfigResult
from hydra.plugins.search_path_plugin import SearchPathPlugin

from verl_opd.paths import CONFIGS

_PRIMARY = "ppo_trainer.yaml"
_PLACE = re.compile(r"(?:pkg|file)://[^\s,\]'\"]+")
# Later slots win, and a recipe may select an algorithm and hardware.
_SLOTS = [
    {"algorithm": None},
    {"hardware": None},
    # Keys that only one engine has. Hydra resolves `model_engine` in this list, and in no list below it.
    {"optional opd_parts/engine@_global_": "${hardware}_${model_engine}"},
    {"optional opd_parts/taught@_global_": "${algorithm}_${model_engine}"},
    {"recipe": None},
]


def _verl_configs() -> Path | None:
    spec = importlib.util.find_spec("verl")
    return Path(spec.origin).resolve().parent / "trainer" / "config" if spec and spec.origin else None


class PrimaryWithPresetSlots(FileConfigSource):
    """verl's `ppo_trainer.yaml` with an empty slot for each group. Without a slot, Hydra demands `+algorithm=`."""

    @staticmethod
    def scheme() -> str:
        return "verl-opd"

    def is_config(self, config_path: str) -> bool:
        return self._normalize_file_name(config_path) == _PRIMARY

    def load_config(self, config_path: str) -> ConfigResult:
        result = super().load_config(config_path)
        result.config["defaults"].extend(_SLOTS)
        return result


def _is_verls(place: str, verl_configs: Path) -> bool:
    in_package = place.replace("/", ".") == "pkg:..verl.trainer.config"
    return in_package or Path(place.removeprefix("file://")).resolve() == verl_configs


def _searches_verls_configs(main: str, verl_configs: Path) -> bool:
    """A primary config of the user's reaches verl's through `hydra.searchpath`, which Hydra reads only after us."""
    if "verl" not in sys.modules:
        return False
    files = Path(main.removeprefix("file://")).glob("*.yaml")
    texts = [*sys.argv, *(file.read_text(errors="replace") for file in files if os.access(file, os.R_OK))]
    return any(_is_verls(place, verl_configs) for text in texts for place in _PLACE.findall(text))


class PresetSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        main = next((entry.path for entry in search_path.get_path() if entry.provider == "main"), None)
        verl_configs = _verl_configs()
        if main is None or verl_configs is None:
            return
        source = f"{PrimaryWithPresetSlots.scheme()}://{verl_configs}"
        if _is_verls(main, verl_configs):
            search_path.prepend("verl-opd", source, anchor=SearchPathQuery(provider="main"))
        elif _searches_verls_configs(main, verl_configs):
            search_path.append("verl-opd", source)
        else:
            return
        search_path.append("verl-opd", f"file://{CONFIGS}")
