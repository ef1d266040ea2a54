"""Checks of host:port and wss:// addresses, as project.yml and settings.yaml write them."""

import ipaddress
import re

_LABEL = r"\w([\w-]{0,61}\w)?"


def is_host(host: str) -> bool:
    """Whether the text is an IP address or a well-formed host name."""
    if ":" in host or re.fullmatch(r"[0-9.]+", host):
        return _ip(host) is not None
    return len(host) <= 253 and re.fullmatch(rf"{_LABEL}(\.{_LABEL})*\.?", host, re.ASCII) is not None


def is_wildcard(host: str) -> bool:
    """Whether the host stands for every interface, as 0.0.0.0 and :: do."""
    return (ip := _ip(host)) is not None and ip.is_unspecified


def address_fault(address: str, *, local: bool) -> str | None:
    """Return what is wrong with the address, as words that can follow its key, or None.

    Only a `local` address, which is one to listen on, may be a wildcard or have port 0.
    """
    parts = re.fullmatch(r"(\[.*:.*\]|[^:]+):(0|[1-9][0-9]{0,4})", address)
    if not parts or not is_host(parts[1]):
        return f'must be host:port, such as 10.0.0.5:8002 or "[fd00::5]:8002", not {address!r:.80}.'
    if not (0 if local else 1) <= int(parts[2]) <= 65535:
        return f"must have a port from 1 to 65535, not {parts[2]}."
    if is_wildcard(parts[1]) and not local:
        return f"must be an address that others can dial, which {parts[1]} is not."
    return None


def is_websocket(address: str) -> bool:
    return address.lower().startswith("wss://")


def server_fault(address: str) -> str | None:
    """As `address_fault`, for the address by which a site or an admin dials the server, which may be of either kind."""
    if "/" in address and not is_websocket(address):
        return "must be host:port, or a wss:// address such as wss://hub.example.org/ccwf."
    return websocket_fault(address) if is_websocket(address) else address_fault(address, local=False)


def websocket_fault(address: str) -> str | None:
    """As `address_fault`, for wss://host[:port][/path]."""
    if "@" in address:  # what comes before it is not quoted
        return "must not hold a user or password. Those of a proxy go into HTTPS_PROXY."
    parts = re.fullmatch(r"wss://(\[[^/]*:[^/]*\]|[^/:]+)(?::([0-9]+))?(/[\w.~%/-]*)?", address, re.ASCII | re.I)
    if not parts or not is_host(parts[1]) or len(address) > 1000:
        return f"must look like wss://hub.example.org/ccwf or wss://hub.example.org:8443, not {address!r:.80}."
    if parts[2] is not None and not 1 <= int(parts[2]) <= 65535:
        return f"must have a port from 1 to 65535, not {parts[2]:.20}."
    return address_fault(f"{parts[1]}:443", local=False)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(re.sub(r"^\[(.*:.*)\]$", r"\1", host))
    except ValueError:
        return None
