"""`verl-opd selftest`: a run and its resume through the real `main_ppo`, and the checks of both."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from verl_opd.config.guards import guard_keys
from verl_opd.config.lookups import is_on_cpu
from verl_opd.errors import UserError, printable
from verl_opd.integration.launch.cluster import starts_own_ray
from verl_opd.integration.launch.composing import compose_with_preset
from verl_opd.integration.launch.inspector import VerlInspector
from verl_opd.integration.plugin import hooks_required
from verl_opd.models.skeleton import quietly
from verl_opd.selftest import machine, report
from verl_opd.selftest.checks import Check, Comparison
from verl_opd.selftest.evidence import Evidence
from verl_opd.selftest.launching import Folders, launch, temporary_folders
from verl_opd.selftest.materials import make_materials
from verl_opd.selftest.settings import Setup, resumed_config, setup_of, unbroken_config

_NAMES_A_PRESET = re.compile(r"(algorithm|recipe)=|--config-name|-cn")


def selftest(arguments: Sequence[str], keep: bool) -> None:
    """Raises UserError unless every check holds."""
    asked, setup = read_launch(arguments)
    print(*report.lines_of_setup(setup), sep="\n", flush=True)
    failed = []
    with temporary_folders(Path(asked.trainer.default_local_dir).expanduser().absolute(), keep) as folders:
        unbroken = Evidence(folders.shared / "unbroken")
        try:
            for check in _checks(setup, folders, unbroken):
                print(report.line_of(check), flush=True)
                failed += [check.name] if check.has_failed else []
        finally:
            ranks = unbroken.ranks() if unbroken.has_ranks else []
            print("", *report.lines_of_machines(ranks, machine.versions()), sep="\n", flush=True)
            if keep:
                print(f"The runs and their logs are in {printable(folders.shared)}", flush=True)
    if failed:
        raise UserError(f"Failed: {', '.join(failed)}. Do not train with these settings. Report the lines above.")
    print("Passed.")


def read_launch(arguments: Sequence[str]) -> tuple[DictConfig, Setup]:
    preset = [] if any(map(_NAMES_A_PRESET.match, arguments)) else ["algorithm=opd"]
    with hooks_required():
        asked = guard_keys(compose_with_preset([*preset, *arguments]), VerlInspector())
    hardware = ["hardware=cpu"] if is_on_cpu(asked) else []
    default = compose_with_preset(["algorithm=opd", f"model_engine={asked.model_engine}", *hardware])
    return asked, setup_of(asked, default)


def _checks(setup: Setup, folders: Folders, unbroken: Evidence) -> Iterator[Check]:
    materials = make_materials(folders.shared, setup.config, setup.steps, setup.adapter_rank, setup.is_tied)
    config, is_own_ray = unbroken_config(setup, materials, unbroken.folder), starts_own_ray(setup.config)
    # The workers of a running cluster do not inherit this process's variables.
    cache = "ray_kwargs.ray_init.runtime_env.env_vars.HF_DATASETS_CACHE"
    OmegaConf.update(config, cache, str(folders.shared / "datasets"), force_add=True)
    launch("unbroken", config, folders, is_own_ray)
    print(f"\n{report.HEADING}")
    with quietly():
        comparison = Comparison(setup, materials, unbroken)
        yield from comparison.of_the_unbroken_run()
        resumed = Evidence(folders.shared / "resumed")
        launch("resumed", resumed_config(config, unbroken.checkpoint(1).path, resumed.folder), folders, is_own_ray)
        yield from comparison.of_the_resumed_run(resumed)
