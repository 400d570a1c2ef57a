"""verl lets go of the ranks' master port before they open it, so another process may get it. Patch 0042."""

import functools
import socket
from types import ModuleType

import ray

from verl_opd.integration.repairs.faults import found
from verl_opd.services.ports import reserve_port


@functools.cache
def reserve_master_ports(groups: ModuleType) -> None:
    choose = groups.get_master_addr_port._function  # the body of verl's task, which runs on the first rank's node

    def choose_and_reserve(master_port_range: list[int] | None = None) -> tuple[str, str]:
        address, port = choose(master_port_range)
        if master_port_range is None and found("unreserved master port", not _is_reserved(address, int(port))):
            port = str(reserve_port(address))
        return address, port

    vars(groups)["get_master_addr_port"] = ray.remote(choose_and_reserve)


def _is_reserved(address: str, port: int) -> bool:
    """Whether only a server with SO_REUSEADDR, such as torch's store, can have it."""

    def can_bind(reuses_address: bool) -> bool:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses_address)
            try:
                server.bind(("", port))
            except OSError:
                return False
        return True

    return not can_bind(reuses_address=False) and can_bind(reuses_address=True)
