"""Refuses a Ray cluster that can never hold a launch, and gives a Ray of the launch's own enough CPUs."""

import json
import os

import ray
from omegaconf import DictConfig
from ray._private import ray_constants, services, utils
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental import internal_kv
from verl.plugin.platform import get_platform

from verl_opd.config.devices import Demand, Node
from verl_opd.errors import UserError

_CPUS_FOR_USERS = 8  # a reward function or a tool may start actors of its own


def starts_own_ray(config: DictConfig) -> bool:
    options = config.ray_kwargs.ray_init
    address = options.get("address") or os.environ.get("RAY_ADDRESS")
    return address == "local" or not (address or services.find_bootstrap_address(options.get("_temp_dir")))


def count_enough_cpus(config: DictConfig, needed: int) -> None:
    """Before Ray starts. A running cluster has counted its own, and Ray refuses another count."""
    options = config.ray_kwargs.ray_init
    if ray.is_initialized() or not starts_own_ray(config):
        options.num_cpus = None
    elif options.num_cpus:
        options.num_cpus = max(options.num_cpus, needed)
    elif utils.get_num_cpus() < needed + _CPUS_FOR_USERS:
        options.num_cpus = needed + _CPUS_FOR_USERS


def device_resource() -> str:
    return str(get_platform().ray_resource_name())


def node_of(resources: dict[str, float]) -> Node:
    return Node(int(resources.get(device_resource(), 0)), int(resources.get("CPU", 0)))


def require_room(demand: Demand) -> None:
    """Devices that another job holds count, since it will end."""
    nodes = [node_of(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    if (shortage := demand.shortage(nodes, device_resource())) and not may_grow():
        raise UserError(shortage)


def may_grow() -> bool:
    """An autoscaler gives each node a type. Its version 1 has that only in its report, as has Ray's mere monitor."""
    state = get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())
    if any(node.ray_node_type_name for node in state.node_states):
        return True
    status = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    made_up = {f"node_{node.node_id.hex()}" for node in state.node_states}
    return bool(status.get("autoscaler_report", {}).get("active_nodes", {}).keys() - made_up)
