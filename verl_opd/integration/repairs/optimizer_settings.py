"""Keeps the config's optimizer settings through a resume. verl would take the checkpoint's, and say nothing.

Patch 0033 fixes that on FSDP. On Megatron, verl also starts the schedule again, which patch 0034 fixes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from verl_opd.integration.repairs.faults import found
from verl_opd.integration.replacing import replaced

# Not every key of a group: some optimizers keep their step count there.
_SETTINGS = ("initial_lr", "max_lr", "min_lr", "betas", "eps", "weight_decay", "momentum")
_PLACING_THE_STATE = {"fused", "capturable"}  # the loaded state lies where the checkpoint's values put it


@contextmanager
def keeping_optimizer_settings(engine: Any) -> Iterator[None]:
    """Around the loading of a checkpoint. The schedule goes on from the checkpoint's step."""
    config, scheduler = engine.optimizer_config, engine.lr_scheduler
    keys = {*_SETTINGS, *(config.override_optimizer_config or {})} - _PLACING_THE_STATE
    if config.get("use_checkpoint_opt_param_scheduler"):
        keys -= {"max_lr", "min_lr"}
    configured = [{key: group[key] for key in keys & group.keys()} for group in engine.optimizer.param_groups]
    is_megatron = engine.engine_config.strategy == "megatron"
    if is_megatron:
        # Otherwise verl does not load the scheduler's step, and afterwards it is too late to. A fixed verl loads just
        # the same with this flag. The scheduler itself still keeps the config's settings.
        with replaced(engine.checkpoint_mananager, "use_checkpoint_opt_param_scheduler", True):
            yield
    else:
        yield
        scheduler.base_lrs = [settings["initial_lr"] for settings in configured]
        for settings, rate in zip(configured, scheduler.lr_lambdas, strict=True):
            settings["lr"] = settings["initial_lr"] * rate(scheduler.last_epoch)
    for group, settings in zip(engine.optimizer.param_groups, configured, strict=True):
        if found("the checkpoint's optimizer settings", any(group.get(key) != settings[key] for key in settings)):
            group.update(settings)
    if is_megatron:
        scheduler.step(0)
