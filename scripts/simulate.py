"""Runs verl's real main_ppo on a CPU as a GPU cluster would, on the stand-ins of docs/internals/testing.md."""

import argparse
import importlib.util
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import hydra
import psutil
from hydra.errors import HydraException

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests" / "simulation"))

from stand_ins import environment  # noqa: E402


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, metavar="N", help="start a Ray cluster first (default: trainer.nnodes)")
    parser.add_argument("--bf16", action="store_true", help="compute in bf16, as GPUs do (default: fp32)")
    parser.add_argument("--counts", type=Path, metavar="FILE", help="append each pass's launches, syncs and bytes")
    parser.add_argument("--python", type=shlex.split, metavar="COMMAND", help="start the run's processes with this")
    parser.add_argument("--selftest", action="store_true", help="run verl-opd selftest in place of main_ppo")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="as for python -m verl.trainer.main_ppo")
    arguments = parser.parse_intermixed_args()
    if arguments.nodes is not None and arguments.nodes < 1:
        parser.error("--nodes must be at least 1")
    return arguments


def isolate() -> None:
    """Starts again with loopback as the only network, unless that has been done or tried."""
    interfaces = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    if interfaces != ["lo"] and not os.environ.get("VERL_OPD_TESTS_USE_NETWORK"):
        isolated = str(ROOT / "scripts" / "isolated")
        os.execv(isolated, [isolated, sys.executable, *sys.argv])
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def compose(overrides: list[str]) -> Any:
    """Without importing verl, which takes seconds."""
    configs = Path(importlib.util.find_spec("verl").origin).parent / "trainer" / "config"
    try:
        with hydra.initialize_config_dir(str(configs), version_base=None):
            return hydra.compose("ppo_trainer", overrides)
    except HydraException as error:
        raise SystemExit(str(error).split("\nConfig search path")[0]) from None


def devices_of_nodes(config: Any, nodes: int) -> list[int]:
    """The trainer's devices lie as its config says. Those of the other pools follow, node by node."""
    pools = [config.trainer]
    if config.trainer.v1.trainer_mode == "separate_async":
        pools.append(config.actor_rollout_ref.rollout)
    teachers = config.distillation.teacher_models.values()
    if config.distillation.nnodes or any(teacher.get("placement") in ("pool", "dedicated") for teacher in teachers):
        pools.append(config.distillation)
    # The guards give a pool that is in use its first node.
    shares = [pool.n_gpus_per_node for pool in pools for _ in range(max(pool.nnodes, 1))]
    return [sum(shares[node::nodes]) for node in range(nodes)]


def main() -> int:
    arguments = parse_arguments()
    isolate()
    # The user's overrides come last, and so win.
    settings = [] if any(each.startswith("hardware=") for each in arguments.overrides) else ["hardware=cpu"]
    if arguments.nodes:
        settings.append(f"trainer.nnodes={arguments.nodes}")
    config = compose([*settings, *arguments.overrides])
    megatron = "megatron" in config.actor_rollout_ref.actor
    if megatron and not environment.MEGATRON_FOLDER.is_dir():
        raise SystemExit(f"Megatron's stand-in is not installed. Run scripts/install-megatron.sh {sys.prefix}")
    if arguments.bf16 and not megatron:
        settings += [
            f"actor_rollout_ref.{side}.fsdp_config.mixed_precision.param_dtype=bf16" for side in ("actor", "ref")
        ]
    if arguments.python:
        settings.append(f"+ray_kwargs.ray_init.runtime_env.py_executable='{shlex.join(arguments.python)}'")
    counts = arguments.counts and arguments.counts.absolute()
    os.environ.update(environment.variables(megatron=megatron, bf16=arguments.bf16, counts=counts))
    program = ["verl_opd", "selftest"] if arguments.selftest else ["verl.trainer.main_ppo"]
    command = [*(arguments.python or [sys.executable]), "-m", *program, *settings]
    nodes = arguments.nodes or config.trainer.nnodes
    if nodes == 1 and not arguments.nodes:
        os.execvp(command[0], [*command, *arguments.overrides])

    from stand_ins import cluster

    with ExitStack() as stack:
        address = stack.enter_context(cluster.nodes(devices_of_nodes(config, nodes)))
        driver = subprocess.Popen([*command, f"ray_kwargs.ray_init.address={address}", *arguments.overrides])
        # The driver decides how a run ends, and the cluster must outlast it. Ctrl-C reaches it from the terminal.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: driver.send_signal(number))
        return driver.wait()


if __name__ == "__main__":
    sys.exit(main())
