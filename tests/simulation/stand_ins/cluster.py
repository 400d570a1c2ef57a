"""Stands for a Ray cluster that was running before the launch."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ray.cluster_utils import Cluster


@contextmanager
def nodes(devices_per_node: list[int]) -> Iterator[str]:
    """Gives the address. Each node works in an empty folder of its own, as another machine would."""
    launch_folder = Path.cwd()
    # Ray would start one idle process for each logical CPU.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    with ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory(prefix="node-")) for _ in devices_per_node]
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        try:
            for folder, devices in zip(folders, devices_per_node, strict=True):
                os.chdir(folder)
                cpus = max(4, 2 * devices)  # as on the smallest machines that clouds rent out
                cluster.add_node(num_cpus=cpus, num_gpus=devices, include_dashboard=False)
        finally:
            os.chdir(launch_folder)
        yield cluster.address
