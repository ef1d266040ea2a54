"""Words for each way in which opening a WebSocket can fail.

They are the same at each attempt, so that a daemon says them once. They quote nothing that a proxy or a web server has
sent but the status code, and no library's text that could hold the proxy's password.
"""

import os
import socket
import ssl
from http import HTTPStatus

import python_socks
from websockets.exceptions import InvalidProxyStatus, InvalidStatus, ProxyError
from websockets.http11 import Response

from ..wire.sockets import NOTHING_ANSWERS, ConnectionFailure
from .proxy import Proxy

# By OpenSSL's X509_V_ERR codes.
_UNKNOWN_AUTHORITY = (
    "its TLS certificate is from an authority that this machine does not trust. If this network inspects TLS, or the "
    "server has a private authority, add that to the system's store or name its file in SSL_CERT_FILE"
)
_WRONG_NAME = "its TLS certificate is for another name, so check the host in the address"
_CERTIFICATE_FAULTS = {
    **dict.fromkeys((2, 18, 19, 20, 21), _UNKNOWN_AUTHORITY),
    9: "its TLS certificate is not valid yet, so check this machine's clock",
    10: "its TLS certificate has expired, or this machine's clock is wrong",
    **dict.fromkeys((62, 64), _WRONG_NAME),
}
_SOCKS_FORBIDDEN = (2, 91)  # the reply codes of SOCKS5 and SOCKS4 for a connection that the rules forbid
_SOCKS_REFUSED = 5  # that of SOCKS5 for a port at which nothing listens


def failure_of(error: Exception, proxy: Proxy | None) -> ConnectionFailure:
    """Name the cause of an exception from the library's `connect`."""
    if proxy is None and isinstance(error, ConnectionRefusedError):
        return NOTHING_ANSWERS  # as at a host:port, where it mostly means that the server is starting
    return ConnectionFailure(_reason(error, proxy), on_the_way=not _is_server_away(error))


def _is_server_away(error: Exception) -> bool:
    """Whether a proxy of either kind has found nobody at the server, which may be starting and is worth waiting for."""
    if isinstance(error, InvalidStatus | InvalidProxyStatus):
        return error.response.status_code in (500, 502, 503, 504)  # tinyproxy answers 500
    return isinstance(cause := error.__cause__, python_socks.ProxyError) and cause.error_code == _SOCKS_REFUSED


def is_login_refused(error: Exception) -> bool:
    """Whether the proxy wants a user and password, or other ones."""
    if isinstance(error, InvalidProxyStatus):
        return error.response.status_code in (401, 407)  # tinyproxy answers a wrong password with 401
    return isinstance(error.__cause__, python_socks.ProxyError) and "authentication" in str(error.__cause__)


def _reason(error: Exception, proxy: Proxy | None) -> str:
    if proxy is not None and (reason := _proxy_reason(error, proxy)):
        return reason
    match error:
        case ssl.SSLCertVerificationError():
            reason = _CERTIFICATE_FAULTS.get(error.verify_code, f"its TLS certificate is bad: {error.verify_message}")
            return reason + (". The certificate may be the proxy's own" if proxy and proxy.scheme == "https" else "")
        case ssl.SSLError() | TimeoutError() if proxy is not None and proxy.scheme == "https":
            problem = f"TLS failed ({error.reason})" if isinstance(error, ssl.SSLError) else "no answer came in time"
            return f"{problem}. Few proxies speak TLS themselves, so try http:// for https:// in {proxy.variable}"
        case ssl.SSLError():
            return f"TLS failed ({error.reason}), so check that the port serves https, and not plain http or ccwf's own"
        case InvalidStatus():
            return _web_server_reason(error.response.status_code)
        case TimeoutError() if proxy is not None:
            return "no answer came in time, from the proxy or from beyond it"
        case TimeoutError():
            return "no answer came in time. If this network has a proxy, name it in HTTPS_PROXY"
        case ConnectionResetError() | ConnectionAbortedError() | BrokenPipeError():
            return "the connection was closed before a WebSocket was open, so check that the port serves https"
        case OSError() if proxy is not None and proxy.scheme in ("socks4", "socks5") and _is_of_server(error):
            return (
                f"this machine cannot look up its name. To have the proxy do that, use socks5h:// in {proxy.variable}"
            )
        case OSError() if proxy is not None:
            return f"the proxy cannot be reached ({_system_words(error)}), so check {proxy.variable}"
        case OSError():
            return f"{_system_words(error)}, so check the host. If this network has a proxy, name it in HTTPS_PROXY"
    return "what answers there closed the connection, or does not speak WebSocket"


def _proxy_reason(error: Exception, proxy: Proxy) -> str | None:
    """Say what the proxy has answered, if the failure is its answer."""
    if not isinstance(error, ProxyError):
        return None
    if isinstance(error, InvalidProxyStatus):
        answer = _status(error.response.status_code)
        if is_login_refused(error) and not _offers_basic_login(error.response):
            return f"the proxy asks for a kind of login other than Basic, such as NTLM or Kerberos ({answer})"
        is_forbidden = error.response.status_code < 500
    elif is_login_refused(error):
        answer = "SOCKS"
        is_forbidden = True
    elif isinstance(cause := error.__cause__, python_socks.ProxyError) and cause.error_code is not None:
        answer = f"SOCKS: {cause}"  # the library's own name for the code
        is_forbidden = cause.error_code in _SOCKS_FORBIDDEN
    else:
        return f"the proxy closed the connection, or is no {proxy.scheme}:// proxy, so check {proxy.variable}"
    if is_login_refused(error) and proxy.has_login:
        return f"the proxy refuses the user and password in {proxy.variable} ({answer})"
    if is_login_refused(error):
        return f"the proxy wants a user and password ({answer}), so add them to {proxy.variable}"
    if is_forbidden:
        return f"the proxy forbids the connection ({answer}), so ask its operator to allow that host and port"
    return f"the proxy cannot reach it ({answer}), so check the host and port, and that it runs"


def _offers_basic_login(response: Response) -> bool:
    offers = response.headers.get_all("Proxy-Authenticate")
    return not offers or any("basic" in offer.lower() for offer in offers)


def _web_server_reason(code: int) -> str:
    answer = _status(code)
    if code == 404:
        return f"the web server there has nothing at that path ({answer}), so check the path in the address"
    if code in (502, 503, 504):
        return f"the reverse proxy there cannot reach ccwf ({answer}), so check that it runs, with `websocket` set"
    if code in (400, 426, 505):
        return (
            f"the upgrade to a WebSocket was lost on the way ({answer}). A reverse proxy, or one that inspects TLS, "
            "must pass on the headers Upgrade and Connection, over HTTP/1.1"
        )
    if code in (401, 403):
        return f"the web server there, or a proxy that inspects TLS, forbids the connection ({answer})"
    if 300 <= code < 400:
        return f"the web server there redirects ({answer}), which is not followed, so check the address"
    return f"the web server there answers {answer} and opens no WebSocket, so check the path in the address"


def _status(code: int) -> str:
    phrases = {status.value: status.phrase for status in HTTPStatus}
    return f"{code} {phrases.get(code, '')}".strip()


def _is_of_server(error: OSError) -> bool:
    """Whether a SOCKS connection failed in the look-up of the server's name, which follows the proxy's greeting."""
    return not isinstance(error, python_socks.ProxyConnectionError)


def _system_words(error: OSError) -> str:
    if isinstance(error, socket.gaierror) or (error.errno or 0) < 0:
        return "its name is not found"
    return os.strerror(error.errno).lower() if error.errno else "none of its addresses answers"
