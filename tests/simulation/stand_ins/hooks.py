"""Imported inside `import verl` in every process, so it only sets up lazy hooks."""

import importlib
from types import ModuleType

import wrapt


@wrapt.when_imported("verl_opd.config.guards.run_rules")
def _allow_clusters(rules: ModuleType) -> None:
    """Stands for a launch on GPUs, which may use any engine and several nodes."""
    rules.RULES = tuple(rule for rule in rules.RULES if rule is not rules.cpu_is_one_fsdp2_host)  # type: ignore[attr-defined]


@wrapt.when_imported("verl.workers.engine")
def _register_engines(engines: ModuleType) -> None:
    importlib.import_module("stand_ins.fsdp")
    if engines.MegatronEngine:
        importlib.import_module("stand_ins.megatron.engine")


@wrapt.when_imported("verl_opd.integration.transformers_rollout.server")
def _serve_on_the_device(server: ModuleType) -> None:
    importlib.import_module("stand_ins.server").install(server)


@wrapt.when_imported("verl_opd.integration.transformers_rollout.replica")
def _check_the_servers_place(replica: ModuleType) -> None:
    importlib.import_module("stand_ins.server").check_placement(replica)
