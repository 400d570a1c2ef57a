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
from omegaconf import OmegaConf

from verl_opd.paths import CONFIGS

_PRIMARY = "ppo_trainer.yaml"
_PLACE = re.compile(r"(?:pkg|file)://[^\s,\]'\"]+")
_PRESET = re.compile(r"^verl_opd:", re.MULTILINE)
_OF_HARDWARE = ("hardware/", "opd_parts/engine/")  # these serve a launch with no preset too
# Later slots win, and a recipe may select an algorithm and hardware.
_SLOTS: dict[str, str | None] = {
    "algorithm": None,
    "hardware": None,
    # Keys that only one engine has. Hydra resolves `model_engine` in this list, and in no list below it.
    "optional opd_parts/engine@_global_": "${hardware}_${model_engine}",
    "optional opd_parts/taught@_global_": "${algorithm}_${model_engine}",
    "recipe": None,
}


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
        defaults = (OmegaConf.to_container(result.config) or {}).get("defaults") or []  # type: ignore[union-attr]
        groups = {name for entry in defaults if isinstance(entry, dict) for name in entry}
        # Another verl may have a group of the same name, or no `model_engine`, and must still run without a preset.
        slots = [
            {name: choice}
            for name, choice in _SLOTS.items()
            if name not in groups and (choice is None or "model_engine" in groups)
        ]
        result.config["defaults"] = [*(defaults or ["_self_"]), *slots]
        return result


class Presets(FileConfigSource):
    """Our own configs. On a verl that they do not fit, the refusal comes before any error of Hydra's."""

    @staticmethod
    def scheme() -> str:
        return "verl-opd-presets"

    def load_config(self, config_path: str) -> ConfigResult:
        _exit_unless_contract_holds(has_preset=not config_path.startswith(_OF_HARDWARE))
        return super().load_config(config_path)


def _exit_unless_contract_holds(has_preset: bool) -> None:
    """Here, since a verl before 0.9 loads no plugin. A program that has not imported verl is launching nothing."""
    if "verl" in sys.modules:
        from verl_opd.integration.contract import exit_unless_contract_holds

        exit_unless_contract_holds(has_preset)


def _is_run_folder(main: str) -> bool:
    stored = Path(main.removeprefix("file://")) / "config.yaml"
    return (
        os.path.isfile(stored)
        and os.access(stored, os.R_OK)
        and bool(_PRESET.search(stored.read_text(errors="replace")))
    )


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
        if "verl" in sys.modules and _is_run_folder(main):
            _exit_unless_contract_holds(has_preset=True)
        source = f"{PrimaryWithPresetSlots.scheme()}://{verl_configs}"
        if _is_verls(main, verl_configs):
            search_path.prepend("verl-opd", source, anchor=SearchPathQuery(provider="main"))
        elif _searches_verls_configs(main, verl_configs):
            search_path.append("verl-opd", source)
        else:
            return
        search_path.append("verl-opd", f"{Presets.scheme()}://{CONFIGS}")
