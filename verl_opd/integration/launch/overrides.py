"""Sees a preset's overrides as Hydra applies them, which no plugin of Hydra's can."""

from types import ModuleType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.lookups import has_preset


def wrap_overrides(config_loader: ModuleType) -> None:
    loader = config_loader.ConfigLoaderImpl
    apply = loader._apply_overrides_to_config

    def apply_and_note(overrides: list[Any], config: DictConfig) -> None:
        apply(overrides, config)
        if has_preset(config):
            note_typed(config, [each.key_or_group for each in overrides if not each.is_hydra_override()])

    loader._apply_overrides_to_config = staticmethod(apply_and_note)


def note_typed(config: DictConfig, keys: list[str]) -> None:
    """So that the guards can tell a choice from a default."""
    typed = sorted({*(config.verl_opd.get("typed") or ()), *keys})
    OmegaConf.update(config, "verl_opd.typed", typed, merge=False, force_add=True)
