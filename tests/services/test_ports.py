import os
import socket
import subprocess
import sys

import pytest
import torch.distributed

from tests.support.runs import require_isolation
from verl_opd.integration.plugin import PRESET_ENV
from verl_opd.services.ports import reserve_port

START_A_GROUP = """
import ray
from verl.single_controller.base import Worker
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

ray.init(num_cpus=2, include_dashboard=False)
pool = RayResourcePool([1], use_gpu=False, max_colocate_count=1)
group = RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(Worker)))
print("port", group.master_port, flush=True)
input()
"""


def ports_given_to_others(address):
    """Linux draws from at most 14,116 ports, so these draws miss a free one less than once in a million."""
    given = set()
    for _ in range(200_000):
        with socket.socket() as other:
            other.bind((address, 0))
            given.add(other.getsockname()[1])
    return given


@pytest.mark.parametrize("address", ["", "127.0.0.1"])
def test_a_reserved_port_goes_to_the_ranks_and_to_nobody_else(address):
    port = reserve_port("127.0.0.1")
    assert port not in ports_given_to_others(address)
    assert torch.distributed.TCPStore("127.0.0.1", port, is_master=True).port == port


@pytest.mark.e2e
def test_a_group_of_verls_workers_keeps_its_port():
    require_isolation()
    variables = os.environ | {PRESET_ENV: "1", "VERL_PLATFORM": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", START_A_GROUP], env=variables, text=True, **pipes) as driver:
        port = next(int(line.split()[1]) for line in driver.stdout if line.startswith("port "))
        given = ports_given_to_others("")
        driver.communicate("\n")
    assert port not in given
