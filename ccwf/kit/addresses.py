"""Checks of host:port addresses, as project.yml and settings.yaml write them."""

import ipaddress
import re

_LABEL = r"\w([\w-]{0,61}\w)?"


def join(host: str, port: int) -> str:
    """Return host:port, with an IPv6 address in brackets."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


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


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(re.sub(r"^\[(.*:.*)\]$", r"\1", host))
    except ValueError:
        return None
