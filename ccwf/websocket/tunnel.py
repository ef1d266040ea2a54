"""A site's or an admin's end of the WebSockets."""

import asyncio
import os
import secrets
import shutil
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

from websockets.asyncio.client import ClientConnection, HTTPProxyConnection, connect
from websockets.exceptions import WebSocketException

from ..errors import ConfigError, Error
from ..wire.route import Route
from ..wire.sockets import LOCAL, SILENCE, ConnectionFailure
from .carry import OPTIONS, carry
from .failures import failure_of, is_login_refused
from .proxy import proxy_for, remove_proxy_logins

OPEN_PATIENCE = 7.0  # seconds; less than a daemon waits for a greeting, so that the cause is known by then
NEXT_ADDRESS_AFTER = 0.25  # seconds for which one of a name's addresses is tried alone

# Seconds before a login that the proxy has refused is tried again. They double, since an account that fails too often
# may be locked.
FIRST_LOGIN_PAUSE = 5.0
LAST_LOGIN_PAUSE = 600.0

# Seconds for which a failure outlasts another connection's success, so that its own dialler still learns of it.
_FAILURE_LIFE = 1.0

# If a proxy closes without an answer, the library ends its reader both here and in `connection_lost`, which raises the
# second time. A daemon would print that traceback at each attempt. The library has no way to be given a subclass.
HTTPProxyConnection.eof_received = lambda self: None  # type: ignore[method-assign]


class _ConnectWithoutRedirects(connect):
    """The library's `connect`, held to the address that the owner gave."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class _TunnelConnection(ClientConnection):
    """The library's connection, made to bear a TLS handshake that fails behind an HTTP proxy.

    asyncio then reports the loss of a connection that it has never reported as made, on which the library raises.
    """

    _is_made = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._is_made = True
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._is_made:
            super().connection_lost(exc)


class Tunnel(Route):
    """The route to a wss:// address: a Unix socket, for each of whose connections it opens a WebSocket.

    The socket is in a folder that only this user can enter. A site's job processes dial it too, so they never need the
    proxy's password.
    """

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._proxy = proxy_for(address)
        self._tls = _verifying_context()
        self._path = Path(tempfile.gettempdir()).absolute() / f"ccwf-{secrets.token_hex(6)}" / "wss"
        self.endpoint = f"{LOCAL}{self._path}"
        self.socket_folders = (self._path.parent,)
        self.has_proxy = self._proxy is not None
        self._carrying: set[asyncio.Task[None]] = set()
        self._failure: ConnectionFailure | None = None  # of the last WebSocket that did not open
        self._failed_at = 0.0
        self._last_has_opened = False
        self._login_pause = FIRST_LOGIN_PAUSE
        self._paused_until = 0.0

    def __str__(self) -> str:
        return self._address if self._proxy is None else f"{self._address} through the proxy {self._proxy.address}"

    def hide_password(self) -> None:
        remove_proxy_logins()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            try:
                self._path.parent.mkdir(mode=0o700)
                stack.callback(shutil.rmtree, self._path.parent, ignore_errors=True)
                listener = await asyncio.start_unix_server(self._on_connection, self._path)
            except OSError as error:
                raise Error(
                    f"cannot make {self._path}, the socket that a wss:// address needs: {error.strerror or error}."
                    " Set TMPDIR to a writable folder with a short path."
                ) from None
            stack.push_async_callback(self._end_connections)
            stack.callback(listener.close)
            yield

    def _cause_of(self, failure: ConnectionFailure) -> ConnectionFailure:
        """If a WebSocket does not open, all that its dialler sees is that the local connection was closed."""
        if failure.refused or failure == SILENCE:
            return failure
        is_current = not self._last_has_opened or asyncio.get_running_loop().time() < self._failed_at + _FAILURE_LIFE
        return self._failure if self._failure is not None and is_current else failure

    def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._carry(reader, writer))
        self._carrying.add(task)
        task.add_done_callback(self._carrying.discard)

    async def _end_connections(self) -> None:
        while self._carrying:
            for task in self._carrying:
                task.cancel()
            await asyncio.wait(self._carrying)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            if websocket := await self._open_websocket():
                await carry(websocket, reader, writer)

    async def _open_websocket(self) -> ClientConnection | None:
        """Return an open WebSocket, or else note the failure."""
        loop = asyncio.get_running_loop()
        if loop.time() < self._paused_until:
            return None
        by_proxy: dict[str, Any] = {"proxy": self._proxy.url if self._proxy else None}
        if self._proxy is None or self._proxy.scheme.startswith("http"):
            by_proxy["happy_eyeballs_delay"] = NEXT_ADDRESS_AFTER
        if self._proxy and self._proxy.scheme == "https":
            by_proxy["proxy_ssl"] = self._tls
        try:
            websocket = await _ConnectWithoutRedirects(
                self._address,
                ssl=self._tls,
                open_timeout=OPEN_PATIENCE,
                user_agent_header="ccwf",
                create_connection=_TunnelConnection,
                **by_proxy,
                **OPTIONS,
            )
        except (OSError, UnicodeError, WebSocketException) as error:  # UnicodeError: a name that DNS cannot hold
            self._failure = failure_of(error, self._proxy)
            self._failed_at = loop.time()
            self._last_has_opened = False
            if is_login_refused(error) and loop.time() >= self._paused_until:
                self._paused_until = loop.time() + self._login_pause
                self._login_pause = min(2 * self._login_pause, LAST_LOGIN_PAUSE)
            return None
        self._last_has_opened = True
        self._login_pause = FIRST_LOGIN_PAUSE
        self._paused_until = 0.0
        return websocket


def _verifying_context() -> ssl.SSLContext:
    """A context that checks the certificate and its name against the system's authorities, or SSL_CERT_FILE's."""
    context = ssl.create_default_context()
    # Python 3.13 adds this flag, which refuses many organisations' own authorities for an extension that they lack.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if authorities := os.environ.get("SSL_CERT_FILE"):
        try:
            context.load_verify_locations(authorities)  # OpenSSL has read it already, but says nothing if that fails
        except OSError as error:
            problem = "it holds no certificate in PEM format" if isinstance(error, ssl.SSLError) else error.strerror
            raise ConfigError(f"cannot read {authorities}, which SSL_CERT_FILE names: {problem}.") from None
    return context
