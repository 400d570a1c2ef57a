"""Imports verl and the worker once, and forks the ranks of each launch that `ranks` writes to its standard input."""

import faulthandler
import gc
import importlib
import os
import pickle
import runpy
import signal
import sys
import threading
import traceback

import torch.distributed

from tests.simulation.stand_ins.environment import MEGATRON_FOLDER
from tests.support.shortcuts import take_shortcuts

PRELOADED = "verl_opd.integration.worker.actor verl_opd.integration.launch.inspector tests.support.workers"
LONGEST_SECONDS = 600


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's print must not pass for a reply
    take_shortcuts()
    for module in PRELOADED.split():
        importlib.import_module(module)
    importlib.import_module("tests.support.configs").config_with("algorithm=opd", "hardware=cpu")
    gc.collect()
    gc.freeze()
    while sys.stdin.buffer.peek():
        pickle.dump(launch(*pickle.load(sys.stdin.buffer)), replies)
        replies.flush()


def launch(file, name, folder, count, variables):
    """The ranks' exit statuses."""
    lifeline, held = os.pipe()
    with open(folder / "log", "w") as log:
        for rank in range(count):
            if os.fork() == 0:
                os.close(held)
                become_rank(file, name, folder, variables | {"RANK": str(rank)}, log, lifeline)
    statuses = []
    # The other ranks of one that has failed would wait in a collective.
    while len(statuses) < count and not any(statuses):
        statuses.append(os.wait()[1])
    os.close(held)
    os.close(lifeline)
    return statuses + [os.wait()[1] for _ in range(count - len(statuses))]


def become_rank(file, name, folder, variables, log, lifeline):
    status = 1
    try:
        for output in (1, 2):
            os.dup2(log.fileno(), output)
        os.environ.update(variables)
        signal.alarm(LONGEST_SECONDS)
        threading.Thread(target=lambda: (os.read(lifeline, 1), os._exit(1)), daemon=True).start()
        faulthandler.enable()
        if str(MEGATRON_FOLDER) in sys.path:
            share_gloos_thread()
        torch.distributed.init_process_group("gloo")
        result = runpy.run_path(file)[name](*pickle.loads((folder / "arguments").read_bytes()))
        (folder / variables["RANK"]).write_bytes(pickle.dumps(result))
        torch.distributed.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def share_gloos_thread():
    """Each group would get a thread that wakes every 10 ms, and Megatron makes dozens of groups for each case."""
    from torch.distributed import ProcessGroupGloo

    device, initialize = ProcessGroupGloo.create_device(hostname="127.0.0.1"), ProcessGroupGloo.__init__

    def initialize_on_the_device(group, store, rank, size, timeout):
        options = ProcessGroupGloo._Options()
        options._devices, options._timeout = [device], timeout
        initialize(group, store, rank, size, options)

    ProcessGroupGloo.__init__ = initialize_on_the_device


if __name__ == "__main__":
    serve()
