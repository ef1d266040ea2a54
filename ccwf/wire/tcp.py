"""Plain TCP sockets, for the ports that ZeroMQ does not own."""

import os
import socket
from typing import Any

LOOPBACK = "127.0.0.1:0"  # with any free port

# In seconds. The kernel notices a dead link even while the job's code holds the GIL or a chunk crawls over a slow one.
KEEPALIVE_IDLE = 10
KEEPALIVE_INTERVAL = 5
KEEPALIVE_PROBES = 3
MAX_UNACKNOWLEDGED = 25  # the same for a link that dies with data on its way


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def joined(host: str, port: int | str) -> str:
    """Return host:port, with an IPv6 address in brackets."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def local_host(host: str) -> str:
    """The IP address at which to listen for a host. Of a name with both kinds, it is the IPv4 one."""
    entries = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    return numeric_host(min(entries, key=lambda entry: entry[0] != socket.AF_INET)[4])


def numeric_host(socket_address: Any) -> str:
    """The IP address in an answer of `getaddrinfo`, with its zone if it has one."""
    return socket.getnameinfo(socket_address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


def address_of(endpoint: tuple[Any, ...]) -> str:
    """A socket's own name or its peer's as host:port. A port that takes both families shows IPv4 peers as IPv6 ones."""
    host, port = endpoint[:2]
    if "." in host:
        host = host.removeprefix("::ffff:")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(address: str) -> socket.socket:
    host, port = host_and_port(address)
    family, _, _, _, resolved = socket.getaddrinfo(local_host(host), port, type=socket.SOCK_STREAM)[0]
    takes_both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    return socket.create_server(resolved, family=family, backlog=1024, dualstack_ipv6=takes_both)


def why_not_listening(error: OSError) -> str:
    """The reason for which `listen` has failed, in words for the user."""
    reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
    advice = ". A port below 1024 takes CAP_NET_BIND_SERVICE" if isinstance(error, PermissionError) else ""
    return f"{reason}{advice}"


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel end the connection if its link dies, with those of the options that this system has."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": KEEPALIVE_IDLE,
        "TCP_KEEPALIVE": KEEPALIVE_IDLE,  # its name on macOS
        "TCP_KEEPINTVL": KEEPALIVE_INTERVAL,
        "TCP_KEEPCNT": KEEPALIVE_PROBES,
        "TCP_USER_TIMEOUT": MAX_UNACKNOWLEDGED * 1000,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
