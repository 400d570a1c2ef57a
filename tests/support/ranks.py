"""Runs a function on gloo ranks, on the CPU platform.

python ranks.py FILE FUNCTION FOLDER
"""

import os
import pickle
import runpy
import subprocess
import sys
import time
from pathlib import Path

from verl_opd.services.ports import reserve_port


def on_two_ranks(python, function, folder, *arguments, variables=None):
    return on_ranks(2, python, function, folder, *arguments, variables=variables)


def on_ranks(count, python, function, folder, *arguments, variables=None):
    """What each rank returned."""
    (folder / "arguments").write_bytes(pickle.dumps(arguments))
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port("127.0.0.1")), "WORLD_SIZE": str(count)}
    inherited = (variables or os.environ).get("PYTHONPATH")
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [inherited])])
    variables = (
        (variables or {})
        | address
        | {
            "VERL_PLATFORM": "cpu",
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": path,
        }
    )
    command = [*python, __file__, function.__code__.co_filename, function.__name__, str(folder)]
    with open(folder / "log", "w") as log:
        ranks = [
            subprocess.Popen(command, env=os.environ | variables | {"RANK": rank}, stdout=log, stderr=log)
            for rank in map(str, range(count))
        ]
    try:
        deadline = time.monotonic() + 600
        # The other rank of one that has failed would wait in a collective.
        while None in (ended := [rank.poll() for rank in ranks]) and not any(ended) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert ended == [0] * count, (folder / "log").read_text()[-5000:]
    finally:
        for rank in ranks:
            rank.kill()
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]


def selected_cases(request):
    """The `name` parameters of this file's tests that are to run, so that `-k` spares the other cases."""
    tests = [item for item in request.session.items if item.module is request.module and hasattr(item, "callspec")]
    return list(dict.fromkeys(test.callspec.params["name"] for test in tests if "name" in test.callspec.params))


if __name__ == "__main__":
    import torch.distributed

    file, name, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    torch.distributed.init_process_group("gloo")
    result = runpy.run_path(file)[name](*pickle.loads((folder / "arguments").read_bytes()))
    (folder / os.environ["RANK"]).write_bytes(pickle.dumps(result))
    torch.distributed.barrier()
