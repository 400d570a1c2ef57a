"""Tells the keys that only one of two verls has from those that the user has changed since a checkpoint."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.changes import settings_of

_NOT_VERLS = "distillation."  # the teachers have names of the user's, and most keys there are ours


def keys_of_only_one_verl(stored: Mapping[str, Any], config: DictConfig, verls: Mapping[str, Any]) -> set[str]:
    """`verls` has the installed verl's defaults, for the engine of both. Empty if that verl stored the config."""
    before, defaults = dict(settings_of(stored)), dict(settings_of(verls))
    added = {key for key in defaults if not _has(stored, key)}
    if not added:
        return set()
    written: Any = OmegaConf.to_container(config)
    now, typed = dict(settings_of(written)), before.get("verl_opd.typed") or ()
    dropped = {key for key in before.keys() - now.keys() - set(typed) if _is_in_a_fixed_group(key, verls)}
    return dropped | {key for key in added if now.get(key) == defaults[key]}


def _has(tree: Any, key: str) -> bool:
    for part in key.split("."):
        if not (isinstance(tree, Mapping) and part in tree):
            return False
        tree = tree[part]
    return True


def _is_in_a_fixed_group(key: str, verls: Mapping[str, Any]) -> bool:
    """Not at the top, nor among the options that verl leaves empty for the user to fill, nor among the teachers."""
    group: Any = verls
    for part in key.split("."):
        if not (isinstance(group, Mapping) and part in group):
            break
        group = group[part]
    return isinstance(group, Mapping) and bool(group) and group is not verls and not key.startswith(_NOT_VERLS)
