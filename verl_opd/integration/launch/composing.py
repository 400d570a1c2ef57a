"""A launch's arguments as a config, for the commands that take them in place of `main_ppo`."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import verl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig

from verl_opd.config.lookups import has_preset
from verl_opd.errors import UserError

_TRAINER_FOLDER = Path(verl.__file__).parent / "trainer"
_READ_FLAGS = ("overrides", "config_path", "config_name", "config_dir", "multirun")


def compose(arguments: Sequence[str]) -> Any:
    flags = _parsed(arguments)
    if flags.multirun:
        raise UserError("This command takes one launch, and -m asks for a sweep. Give it one trial's overrides.")
    return _composed(flags, flags.overrides)


def compose_with_preset(arguments: Sequence[str]) -> Any:
    try:
        return _with_preset(compose(arguments))
    except HydraException as error:
        raise _as_user_error(error) from None


def compose_trials(arguments: Sequence[str]) -> list[Any]:
    """One config, or with -m one for each trial."""
    flags = _parsed(arguments)
    if not flags.multirun:
        return [compose_with_preset(arguments)]
    try:
        (trials,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(flags.overrides), None)
        return [_with_preset(_composed(flags, trial)) for trial in trials]
    except HydraException as error:
        raise _as_user_error(error) from None


def _parsed(arguments: Sequence[str]) -> Namespace:
    """By Hydra's own parser, so that every spelling is that of `main_ppo`."""
    parser = get_args_parser()
    flags, unknown = parser.parse_known_intermixed_args(list(arguments))
    defaults = vars(parser.parse_args([]))
    others = [
        name for name, value in vars(flags).items() if name not in (*_READ_FLAGS, "run") and value != defaults[name]
    ]
    if unknown or others:
        flag = unknown[0] if unknown else f"--{others[0].replace('_', '-')}"
        raise UserError(
            f"{flag} is no part of a launch. Give overrides, -m, --config-path, --config-name or --config-dir."
        )
    return flags


def _composed(flags: Namespace, overrides: Sequence[str]) -> Any:
    # As for `main_ppo`, a relative --config-path starts at verl's trainer folder.
    with hydra.initialize_config_dir(str(_TRAINER_FOLDER / (flags.config_path or "config")), version_base=None):
        if flags.config_dir:
            if not os.path.isdir(flags.config_dir):
                raise UserError(f"--config-dir {flags.config_dir} is not a folder. Correct it.")
            loader = GlobalHydra.instance().config_loader()
            search_path = loader.get_search_path()
            search_path.prepend("command-line", f"file://{os.path.abspath(flags.config_dir)}", anchor="schema")
            loader.repository.initialize_sources(search_path)  # type: ignore[attr-defined]
        return hydra.compose(flags.config_name or "ppo_trainer", list(overrides))


def _with_preset(config: DictConfig) -> DictConfig:
    if not has_preset(config):
        raise UserError("No preset is selected. Add algorithm=opd, opd_pg, opd_grpo or dr_grpo, or a recipe=.")
    sys.path.insert(0, os.getcwd())  # as `python -m` does, so that the user's modules are found alike
    return config


def _as_user_error(error: HydraException) -> UserError:
    return UserError(str(error).split("\nConfig search path")[0])
