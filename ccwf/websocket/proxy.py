"""The proxy that the environment names for a wss:// address, and the keeping of its password."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from ..errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5h": 1080, "socks5": 1080, "socks4a": 1080, "socks4": 1080}

# The login ends at the last @, so that a password may hold @, /, # and the like as they are.
_URL = re.compile(r"(?P<prefix>[A-Za-z0-9]+://|)(?:(?P<login>.*)@)?(?P<place>[^@]*)", re.DOTALL)
_PLACE = re.compile(r"(?P<host>\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?/?", re.ASCII)


@dataclass(frozen=True)
class Proxy:
    """A forward proxy, HTTP or SOCKS. Only `url` holds the password, so the rest may be shown."""

    variable: str
    """The environment variable that names it."""
    scheme: str
    address: str
    has_login: bool
    url: str = field(repr=False)


def proxy_for(server: str) -> Proxy | None:
    """Return the proxy for a wss:// address: that of HTTPS_PROXY or else ALL_PROXY, unless NO_PROXY lists the host."""
    proxies = getproxies_environment()
    proxies["no"] = proxies.get("no", "").replace("*.", ".")  # Python knows a domain only as .example.org
    target = urlsplit(server)
    if proxy_bypass_environment(f"{target.hostname}:{target.port or 443}", proxies):
        return None
    for kind in ("https", "all"):
        if value := proxies.get(kind, "").strip():
            lower_case = f"{kind}_proxy"  # which wins where both spellings are set
            return _parse(lower_case if lower_case in os.environ else lower_case.upper(), value)
    return None


def remove_proxy_logins() -> None:
    """Take the user and password out of every proxy variable of this process, so that no child inherits them."""
    for name, value in list(os.environ.items()):
        if name.lower().endswith("_proxy") and (parts := _URL.fullmatch(value.strip())) and parts["login"] is not None:
            os.environ[name] = parts["prefix"] + parts["place"]


def _parse(variable: str, value: str) -> Proxy:
    """No fault quotes the value, since any part of a malformed one may be the password."""
    parts = _URL.fullmatch(value)
    assert parts is not None  # every text matches
    scheme = parts["prefix"].removesuffix("://").lower() or "http"
    if scheme not in _DEFAULT_PORTS:
        raise ConfigError(f"{variable} must begin with one of {', '.join(f'{name}://' for name in _DEFAULT_PORTS)}.")
    place = _PLACE.fullmatch(parts["place"])
    port = int(place["port"] or _DEFAULT_PORTS[scheme]) if place else 0
    if place is None or not _fits_in_url(place["host"]) or not 1 <= port <= 65535:
        raise ConfigError(f"{variable} must look like http://proxy.example.org:3128 or http://user:password@host:port.")
    address = f"{place['host']}:{port}"
    login = "" if parts["login"] is None else _encoded_login(variable, parts["login"])
    if scheme.startswith("socks") and not unquote(login).isascii():
        raise ConfigError(f"the user and password of a SOCKS proxy must be ASCII, and those in {variable} are not.")
    return Proxy(variable, scheme, address, has_login=bool(login), url=f"{scheme}://{login}{address}")


def _fits_in_url(host: str) -> bool:
    try:
        urlsplit(f"//{host}")
    except ValueError:  # it has brackets, and no IPv6 address in them
        return False
    return True


def _encoded_login(variable: str, login: str) -> str:
    """Return `user:password@` with both percent-encoded, whether or not they were before."""
    user, _, password = login.partition(":")
    try:
        user, password = (quote(unquote(part, errors="strict"), safe="") for part in (user, password))
    except UnicodeError:
        raise ConfigError(f"the user or password in {variable} is not UTF-8. Write a % in them as %25.") from None
    if "%3A" in user:
        raise ConfigError(f"the user in {variable} has a colon in it, which no proxy can be told.")
    return f"{user}:{password}@"
