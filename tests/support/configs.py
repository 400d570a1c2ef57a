"""Composed configs, quickly: Hydra takes half a second for each."""

import copy
import functools

from omegaconf import OmegaConf

from verl_opd.integration.launch import compose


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
            value = OmegaConf.from_dotlist([f"value={override.split('=', 1)[1]}"]).value
            OmegaConf.update(config, key.lstrip("+"), value, merge=False, force_add=key.startswith("+"))
    return config
