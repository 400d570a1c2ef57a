"""Makes the CPU platform known to verl. Each function gets the module of verl that has just been imported."""

import functools
import importlib
from types import ModuleType
from typing import Any


def register_platform(platforms: ModuleType) -> None:
    importlib.import_module("verl_opd.integration.cpu.platform")


def register_engine(engines: ModuleType) -> None:
    importlib.import_module("verl_opd.integration.cpu.engine")


def use_gloo(distributed: ModuleType) -> None:
    """verl would ask for the backend `cpu:gloo,cpu:gloo`, which torch refuses, and a platform cannot change that."""
    initialize = distributed.initialize_global_process_group_ray

    @functools.wraps(initialize)
    def initialize_with_gloo(timeout_second: int | None = None, backend: str | None = None, **options: Any) -> None:
        initialize(timeout_second, backend or "gloo", **options)

    distributed.initialize_global_process_group_ray = initialize_with_gloo  # type: ignore[attr-defined]
