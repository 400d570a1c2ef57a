"""Keeps a run on one machine off the network: TransferQueue and the rollout servers take anyone's requests."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from omegaconf import DictConfig
from ray._private import ray_constants

from verl_opd.integration.launch.cluster import starts_own_ray
from verl_opd.integration.replacing import replaced


@contextmanager
def on_loopback_if_alone(config: DictConfig) -> Iterator[None]:
    """Around the life of a Ray that the launch starts itself. Its servers all bind the address of Ray's node."""
    options, switch = config.ray_kwargs.ray_init, ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    pools = config.trainer, config.actor_rollout_ref.rollout, config.distillation
    is_alone = starts_own_ray(config) and all(pool.nnodes <= 1 for pool in pools)
    is_chosen = switch in os.environ or options.get("_node_ip_address")
    with ExitStack() as stack:
        if is_alone and not is_chosen and sys.platform == "linux":
            variables = {switch: "0", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
            for name in variables.keys() - os.environ.keys():
                os.environ[name] = variables[name]
                stack.callback(os.environ.pop, name, None)
            stack.enter_context(replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))  # Ray has read the switch already
        yield
