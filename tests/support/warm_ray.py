"""Has a Ray that a warm process starts fork its own Python processes from warm_python's server too."""

import argparse
import subprocess
import sys

from ray._private import services, utils
from ray._private.runtime_env.context import RuntimeEnvContext

_IN_RAYLETS_COMMAND = ("--python_worker_command=", "--dashboard_agent_command=", "--runtime_env_agent_command=")
# A forked agent is not the raylet's child, so it learns of the raylet's end from its standard input.
VARIABLES = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}


def start_rays_processes_with(python):
    start = services.start_ray_process

    def in_raylets_command(argument):
        is_command = argument.startswith(_IN_RAYLETS_COMMAND)
        return argument.replace(sys.executable, subprocess.list2cmdline(python), 1) if is_command else argument

    def start_warm(command, *arguments, **options):
        if command[0] == sys.executable:
            return start([*python, *command[1:]], *arguments, **options)
        options["env_updates"] = (options.get("env_updates") or {}) | VARIABLES
        return start(list(map(in_raylets_command, command)), *arguments, **options)

    services.start_ray_process = start_warm


def set_up_worker(arguments):
    """Does what Ray's setup_worker.py does before it starts another Python. Gives that one's arguments."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--serialized-runtime-env-context", default="{}")
    parser.add_argument("--language")
    options, remaining = parser.parse_known_args(arguments)
    context = RuntimeEnvContext.deserialize(options.serialized_runtime_env_context)
    assert not context.command_prefix, "This runtime_env needs a cold launch."
    utils.update_envs(context.env_vars)
    return remaining
