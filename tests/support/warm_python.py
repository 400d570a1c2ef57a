"""A stand-in for `python` that forks from a process which has already imported torch, transformers and Ray.

A run starts a dozen processes one after another, and each spends most of its start-up on those imports. verl and the
plugin are not preloaded, so they hook in as they always do. Tests of process groups use the real `python`.

    python warm_python.py --serve SOCKET            # until its standard input closes
    python -S warm_python.py SOCKET ARGUMENT...     # like `python ARGUMENT...`
"""

import json
import os
import signal
import socket
import sys

PRELOADED = (
    "torch._dynamo torch.distributed.fsdp torch.distributed.checkpoint.state_dict tensordict pandas datasets peft "
    "transformers.modeling_utils transformers.models.auto.processing_auto transformers.models.llama.modeling_llama "
    "megatron.core fastapi aiohttp.web uvicorn zmq.asyncio msgspec jsonschema torchdata.stateful_dataloader "
    "ray.dag.compiled_dag_node ray.experimental.state.api ray.dashboard.optional_deps ray.autoscaler.v2.sdk"
)


def run_through_server(address, arguments):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")
        reply = connection.makefile()
        child = int(reply.readline())
        if arguments[0] == "-m":  # a launch, which handles these itself
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                signal.signal(number, lambda number, frame: os.kill(child, number))
        sys.exit(int(reply.readline() or 1))


def remember_parsed_interpolations():
    """OmegaConf parses the same few interpolations thousands of times, which is a seventh of a worker test."""
    import functools

    from omegaconf import _utils, base

    base.parse = _utils.parse = functools.cache(base.parse)


def serve(address):
    import gc
    import importlib
    import select
    import warnings

    import warm_ray

    os.environ.update(warm_ray.VARIABLES)
    warm_ray.start_rays_processes_with([sys.executable, "-S", __file__, address])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in PRELOADED.split():
            importlib.import_module(module)
    remember_parsed_interpolations()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(64)
        print("ready", flush=True)
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if os.fork() == 0:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                become_client(connection)
            connection.close()


def become_client(connection):
    import atexit
    import random
    import runpy
    import threading
    import traceback

    import numpy
    import warm_ray

    for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    arguments, environment, folder = json.loads(connection.makefile().readline())
    connection.sendall(f"{os.getpid()}\n".encode())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    if arguments[0].endswith("setup_worker.py"):
        arguments = warm_ray.set_up_worker(arguments[1:])
    sys.path[:1] = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    random.seed()
    numpy.random.seed()
    threading.Thread(target=lambda: (connection.recv(1), os._exit(1)), daemon=True).start()  # dies with the client
    status = 0
    try:
        arguments = arguments[arguments[0] == "-u" :]
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy._run_module_as_main(arguments[1])
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except BaseException:
        status = 1
        traceback.print_exc()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    connection.sendall(f"{status}\n".encode())
    os._exit(status)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(sys.argv[2])
    else:
        run_through_server(sys.argv[1], sys.argv[2:])
