"""A free port for a server that another process opens later."""

import socket


def reserve_port(address: str) -> int:
    """For a minute, Linux gives the port only to a server that asks for it by number, with SO_REUSEADDR.

    The end of a connection that closes first stays in TIME_WAIT, even when its process is gone.
    """
    with socket.create_server(("", 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((address, port)):
            listener.accept()[0].close()
    return port
