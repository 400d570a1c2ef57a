"""A real `vllm serve` on a CPU, for tests that run in the environment of `scripts/install-stack.sh`."""

import http.client
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from verl_opd.services.ports import reserve_port

HOST = "127.0.0.1"
START_TIMEOUT_S = 600
STOP_TIMEOUT_S = 20

CPU_ENVIRONMENT = {
    # In GiB. Without it vLLM reserves most of the machine's memory.
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # One thread, free to move: by default vLLM pins a thread to nearly every core.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Even an eager engine would compile the function that ranks log-probs, during the first request.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": HOST,
    "VLLM_NO_USAGE_STATS": "1",
}
CPU_FLAGS = (
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=256",
    "--max-num-batched-tokens=512",
    "--max-num-seqs=8",
)


@contextmanager
def serve_vllm(model_folder: str | Path, *extra_flags: str) -> Iterator[str]:
    """Serve a model whose head size is 32 or more, and yield the base URL, without `/v1`.

    The model's name is `str(model_folder)`. `extra_flags` come last, so they override `CPU_FLAGS`.
    """
    port = reserve_port(HOST)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model_folder)]
    command += [f"--host={HOST}", f"--port={port}", *CPU_FLAGS, *extra_flags]
    with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log") as log:
        server = subprocess.Popen(
            command,
            env=os.environ | CPU_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            _wait_until_healthy(server, port)
            yield f"http://{HOST}:{port}"
        except Exception:
            # pytest shows this beside the failure.
            print(Path(log.name).read_text(errors="replace"), file=sys.stderr)
            raise
        finally:
            _stop_process_group(server)


def _wait_until_healthy(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        if server.poll() is not None:
            raise RuntimeError(f"vllm serve exited with status {server.returncode} before it was ready.")
        with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.5)
    raise TimeoutError(f"vllm serve was not ready after {START_TIMEOUT_S} s.")


def _stop_process_group(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    with suppress(subprocess.TimeoutExpired):
        server.wait(STOP_TIMEOUT_S)
    # The engine and its worker are separate processes, which can outlive the server.
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()
