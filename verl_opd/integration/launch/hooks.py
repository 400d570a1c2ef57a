"""The three wraps through which a launch reaches us. A config with no preset passes through untouched.

So each takes whatever arguments another verl may pass.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from omegaconf import DictConfig

from verl_opd.config.lookups import TRAINER_PREFIX, has_preset, is_on_cpu
from verl_opd.integration.launch import accelerator_warnings


def wrap_validate_config(config_utils: ModuleType) -> None:
    """The last call before Ray starts whose errors end the run: Hydra's callbacks only warn."""
    validate = config_utils.validate_config

    @functools.wraps(validate)
    def validate_with_guards(config: DictConfig, *arguments: Any, **options: Any) -> Any:
        if not is_on_cpu(config):
            accelerator_warnings.release()
        if has_preset(config) or is_on_cpu(config):
            _wrap_run_ppo_of_main()
        if not has_preset(config):
            return validate(config, *arguments, **options)
        _exit_unless_contract_holds(config)
        from verl_opd.integration.launch.start import guard_launch

        guard_launch(config)  # calls verl's own checks too, once the guards have rewritten their inputs
        return None

    config_utils.validate_config = validate_with_guards  # type: ignore[attr-defined]


def _exit_unless_contract_holds(config: DictConfig) -> None:
    """A script may have made its config without Hydra."""
    from verl_opd.integration.contract import exit_unless_contract_holds

    exit_unless_contract_holds(has_preset(config))


@functools.cache  # a sweep validates each of its trials
def _wrap_run_ppo_of_main() -> None:
    """Under `python -m`, verl's entry module runs as `__main__`, which no import hook sees."""
    main = sys.modules["__main__"]
    if getattr(main.__spec__, "name", None) == "verl.trainer.main_ppo":
        wrap_run_ppo(main)


def wrap_run_ppo(main_ppo: ModuleType) -> None:
    """Scripts may call `run_ppo` without validating, and some work has to surround the whole run."""
    run = main_ppo.run_ppo

    @functools.wraps(run)
    def run_with_plugin(config: DictConfig, *arguments: Any, **options: Any) -> Any:
        if not (has_preset(config) or is_on_cpu(config)):
            return run(config, *arguments, **options)
        _exit_unless_contract_holds(config)
        from verl_opd.integration.launch.start import hooked_in_a_running_ray, launched

        runner = arguments[0] if arguments else options.get("task_runner_class")
        with launched(config) as final_config, hooked_in_a_running_ray(final_config, runner):
            return run(final_config, *arguments, **options)

    main_ppo.run_ppo = run_with_plugin  # type: ignore[attr-defined]


def wrap_get_trainer_cls(trainers: ModuleType) -> None:
    """Registers our trainers only when one is asked for: importing them costs every other process time."""
    get = trainers.get_trainer_cls

    @functools.wraps(get)
    def get_with_ours(name: str, *arguments: Any, **options: Any) -> type:
        if name.startswith(TRAINER_PREFIX):
            importlib.import_module("verl_opd.integration.driver.trainer")
        return get(name, *arguments, **options)

    trainers.get_trainer_cls = get_with_ours  # type: ignore[attr-defined]
