"""The `verl.plugins` entry point. It runs inside `import verl` in every process, so it only sets up lazy hooks."""

import importlib
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

from verl_opd.errors import UserError, first_line
from verl_opd.integration.launch import accelerator_warnings
from verl_opd.releases import VERL, VERL_RELEASES

# Once a module of verl or Hydra has been imported, it is handed to the function of ours that is named beside it.
_HOOKS = {
    "hydra._internal.config_loader_impl": "launch.overrides:wrap_overrides",
    "verl.utils.config": "launch.hooks:wrap_validate_config",
    "verl.trainer.main_ppo": "launch.hooks:wrap_run_ppo",
    "verl.trainer.ppo.v1": "launch.hooks:wrap_get_trainer_cls",
    "verl.trainer.ppo.core_algos": "registries.estimators:register",
    "verl.trainer.distillation.losses": "registries.loss_modes:register",
    "verl.workers.rollout": "transformers_rollout.registration:register_rollout",
    "verl.workers.engine_workers": "transformers_rollout.registration:offer_weight_sender",
    "verl.checkpoint_engine.base": "transformers_rollout.registration:offer_weight_sender",
    "verl.checkpoint_engine": "transformers_rollout.registration:register_weight_transport",
    "verl.workers.config.distillation": "transformers_rollout.registration:allow_transformers_teachers",
}
# Only in the processes of a run with a preset.
_PRESET_HOOKS = {
    "transfer_queue.interface": "cluster.reservations:give_the_job_its_own_queue",
    "verl.utils.tracking": "driver.tracking:keep_secrets_from_loggers",
    "verl.single_controller.ray.base": "repairs.master_port:reserve_master_ports",
    "verl.workers.rollout.vllm_rollout.utils": "rollout.pool_replies:keep_sampled_tokens_vllm",
    "verl.workers.rollout.sglang_rollout.async_sglang_server": "rollout.pool_replies:keep_sampled_tokens_sglang",
}
# Only in the processes of a run with `hardware=cpu`.
_CPU_HOOKS = {
    "verl.plugin.platform": "cpu.registration:register_platform",
    "verl.utils.distributed": "cpu.registration:use_gloo",
    "verl.workers.engine": "cpu.registration:register_engine",
}
PRESET_ENV = "VERL_OPD_PRESET"


_failures: dict[str, Exception] = {}  # kept quiet, since a run with no preset needs none of the hooks


def require_hooks() -> None:
    if _failures:
        for error in _failures.values():
            traceback.print_exception(error)
        causes = "; ".join(f"{what}: {first_line(error)}" for what, error in _failures.items())
        remedy = replace(VERL, pinned=VERL_RELEASES[-1], reinstalls=True).remedy
        raise UserError(
            f"verl-opd could not hook into verl ({causes}), so its presets would go wrong. "
            f"The log above has the traceback. {remedy}"
        )


@contextmanager
def hooks_required() -> Iterator[None]:
    """Around the guards: they import the hooked parts of verl, and would blame a key for what a hook left out."""
    try:
        yield
    finally:
        require_hooks()


def _on_import(module_name: str, target: str) -> None:
    import wrapt

    def hook(module: ModuleType) -> None:
        try:
            ours, function = target.split(":")
            getattr(importlib.import_module(f"verl_opd.integration.{ours}"), function)(module)
        except Exception as error:
            _failures[target] = error
            accelerator_warnings.release()  # the hook that would let them out may be this one

    wrapt.register_post_import_hook(hook, module_name)


def _install() -> None:
    from omegaconf import OmegaConf

    from verl_opd.paths import PACKAGE

    accelerator_warnings.hold()
    OmegaConf.register_new_resolver("verl_opd.file", lambda name: str(PACKAGE / name), replace=True)
    hooks = _HOOKS | (_PRESET_HOOKS if os.environ.get(PRESET_ENV) else {})
    for module_name, target in (hooks | (_CPU_HOOKS if os.environ.get("VERL_PLATFORM") == "cpu" else {})).items():
        _on_import(module_name, target)


try:
    _install()
except Exception as error:
    _failures["entry point"] = error
    accelerator_warnings.release()
