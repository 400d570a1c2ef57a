"""Sees a preset's overrides as Hydra applies them, which no plugin of Hydra's can."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from hydra.core.override_parser.types import OverrideType
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError

from verl_opd.config.lookups import has_preset
from verl_opd.errors import printable


def wrap_overrides(config_loader: ModuleType) -> None:
    loader = config_loader.ConfigLoaderImpl
    apply = loader._apply_overrides_to_config

    def apply_and_note(overrides: list[Any], config: DictConfig) -> None:
        if not has_preset(config):
            return apply(overrides, config)
        _exit_unless_contract_holds()
        if config.verl_opd.get("facts"):
            _open_stored(config)
        mistakes = []
        for override in overrides:
            try:
                apply([override], config)
            except ConfigCompositionException as error:
                if not isinstance(error.__cause__, ConfigAttributeError | ConfigKeyError):
                    raise
                if mistake := _mistake_in(override.key_or_group, config):
                    mistakes.append(mistake)
                else:
                    apply([replace(override, type=OverrideType.FORCE_ADD)], config)
        if mistakes:
            raise ConfigCompositionException("\n".join(map(printable, mistakes)))
        note_typed(config, [each.key_or_group for each in overrides if not each.is_hydra_override()])

    loader._apply_overrides_to_config = staticmethod(apply_and_note)


def _exit_unless_contract_holds() -> None:
    # Imported late, here and below: this module is loaded inside `import verl`, in every process.
    from verl_opd.integration.contract import exit_unless_contract_holds

    exit_unless_contract_holds()


def _open_stored(config: DictConfig) -> None:
    from verl_opd.config.stored import open_stored
    from verl_opd.integration.launch.verls_defaults import verls_defaults

    open_stored(config, verls_defaults)


def _mistake_in(key: str, config: DictConfig) -> str | None:
    """None for a key that the config lacks only because it is an added teacher's, or is newer than a stored config."""
    from verl_opd.config.guards.defaults import base_defaults
    from verl_opd.config.spelling import merged, nearest_key

    tree: Any = OmegaConf.to_container(config)
    meant, is_declared = nearest_key(key, merged(base_defaults(), tree | {"hardware": None, "recipe": None}))
    if meant == key and is_declared and "." in key:
        return None
    if meant in (None, key):
        return f"Could not override '{key}', which is not in the config. To add it, type +{key}=..."
    return f"{key} is not a key. Did you mean {meant}? To add a key of your own, type +{key}=..."


def note_typed(config: DictConfig, keys: list[str]) -> None:
    """So that the guards can tell a choice from a default."""
    typed = sorted({*(config.verl_opd.get("typed") or ()), *keys})
    OmegaConf.update(config, "verl_opd.typed", typed, merge=False, force_add=True)
