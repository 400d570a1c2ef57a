"""Runs a function on gloo ranks, on the CPU platform. Each rank is a new fork of a `rank_server`."""

import atexit
import functools
import os
import pickle
import subprocess
from pathlib import Path

from verl_opd.services.ports import reserve_port

_SERVER = Path(__file__).with_name("rank_server.py")


def on_two_ranks(python, function, folder, *arguments, variables=None):
    return on_ranks(2, python, function, folder, *arguments, variables=variables)


def on_ranks(count, python, function, folder, *arguments, variables=None):
    """What each rank returned."""
    (folder / "arguments").write_bytes(pickle.dumps(arguments))
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port("127.0.0.1")), "WORLD_SIZE": str(count)}
    inherited = (variables or os.environ).get("PYTHONPATH")
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [inherited])])
    on_cpu = {"VERL_PLATFORM": "cpu", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    variables = (variables or {}) | on_cpu
    server = _server(tuple(python), frozenset(variables.items()))
    launch = function.__code__.co_filename, function.__name__, folder, count, os.environ | variables | address
    pickle.dump(launch, server.stdin)
    server.stdin.flush()
    statuses = pickle.load(server.stdout)
    assert statuses == [0] * count, f"{(folder / 'log').read_text()[-5000:]}\nThe ranks ended with {statuses}."
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


@functools.cache
def _server(python, variables):
    """One for each set of variables, since verl reads them as it is imported."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([*python, str(_SERVER)], env=os.environ | dict(variables), **pipes)
    atexit.register(server.communicate)
    return server


def from_first_rank(function, *arguments):
    """For what one process makes and hands to all the ranks, as a launch does with its config."""
    import torch.distributed

    result = [function(*arguments) if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(result)
    return result[0]


def selected_cases(request):
    """The `name` parameters of this file's tests that are to run, so that `-k` spares the other cases."""
    tests = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    return list(dict.fromkeys(test.callspec.params["name"] for test in tests if "name" in test.callspec.params))
