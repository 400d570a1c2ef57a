"""Keeps the port of a group of ranks free while they start. verl lets go of it, and another process may get it."""

import functools
from types import ModuleType
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from verl_opd.services.ports import reserve_port


@ray.remote
def _reserve_on_this_node() -> tuple[str, str]:
    address = ray.util.get_node_ip_address().strip("[]")
    return address, str(reserve_port(address))


def reserve_master_ports(groups: ModuleType) -> None:
    choose = groups.RayWorkerGroup._get_master_addr_port

    @functools.wraps(choose)
    def reserve_unless_given(group: Any, pg: Any, bundle_index: int = 0, master_port_range: Any = None) -> None:
        if group._master_addr is None and group._master_port is None and master_port_range is None:
            at_first_rank = PlacementGroupSchedulingStrategy(pg, bundle_index)
            reserved = _reserve_on_this_node.options(scheduling_strategy=at_first_rank).remote()
            group._master_addr, group._master_port = ray.get(reserved)
        choose(group, pg, bundle_index, master_port_range)

    groups.RayWorkerGroup._get_master_addr_port = reserve_unless_given
