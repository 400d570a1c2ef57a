"""Composed configs, quickly: Hydra takes half a second for each."""

import copy
import functools

from omegaconf import OmegaConf

from verl_opd.integration.launch.composing import compose
from verl_opd.integration.launch.overrides import note_typed

REFS_OVERRIDES = "actor_rollout_ref.ref.megatron.override_transformer_config"


@functools.cache
def _composed(groups):
    return compose(groups)


def config_with(*overrides):
    """As on the command line, where the last value wins."""
    keys = {override.split("=")[0]: override for override in overrides}
    is_group = lambda key: "." not in key  # noqa: E731
    config = copy.deepcopy(_composed(tuple(override for key, override in keys.items() if is_group(key))))
    for key, override in keys.items():
        if not is_group(key):
            value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={override.split('=', 1)[1]}"]))["value"]
            if REFS_OVERRIDES in key and OmegaConf.is_interpolation(
                reference := config.actor_rollout_ref.ref.megatron, "override_transformer_config"
            ):
                reference.override_transformer_config = {}  # as Hydra does; OmegaConf would write into the actor's
            OmegaConf.update(config, key.lstrip("+"), value, merge=False, force_add=key.startswith("+"))
    if "verl_opd" in config:
        note_typed(config, [key.lstrip("+") for key in keys if not is_group(key)])
    return config


def leaves(tree, prefix=""):
    for name, value in tree.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) and value else [prefix + name]
