"""Runs a function on two gloo ranks, on the CPU platform.

python ranks.py FILE FUNCTION FOLDER
"""

import os
import pickle
import runpy
import socket
import subprocess
import sys
from pathlib import Path


def on_two_ranks(python, function, folder, *arguments):
    """What each rank returned."""
    (folder / "arguments").write_bytes(pickle.dumps(arguments))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = address | {
        "VERL_PLATFORM": "cpu",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": path,
    }
    command = [*python, __file__, function.__code__.co_filename, function.__name__, str(folder)]
    with open(folder / "log", "w") as log:
        ranks = [
            subprocess.Popen(command, env=os.environ | variables | {"RANK": rank}, stdout=log, stderr=log)
            for rank in "01"
        ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0], (folder / "log").read_text()[-5000:]
    finally:
        for rank in ranks:
            rank.kill()
    return [pickle.loads((folder / rank).read_bytes()) for rank in "01"]


if __name__ == "__main__":
    import torch.distributed

    file, name, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    torch.distributed.init_process_group("gloo")
    result = runpy.run_path(file)[name](*pickle.loads((folder / "arguments").read_bytes()))
    (folder / os.environ["RANK"]).write_bytes(pickle.dumps(result))
    torch.distributed.barrier()
