"""The server's end of the WebSockets, which passes each on to the server's own port."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from websockets.asyncio.server import ServerConnection, serve

from ..errors import Error
from ..logs import log
from ..wire.tcp import address_of, host_and_port, listen, why_not_listening
from .carry import OPTIONS, carry, cut
from .certificate import ServerCertificate
from .strangers import MAX_SECONDS, GuardedSocket

# The handshake of CURVE has messages of fixed sizes. In all, the server's port sends 246 bytes to a key that it
# refuses, and 301 to one that it admits. So the gateway can tell members from strangers without reading anything.
MOST_SENT_TO_STRANGER = 256


class _GatewayConnection(ServerConnection):
    """A WebSocket that is held to a stranger's limits until the server's port has admitted its key."""

    def __init__(self, guard: GuardedSocket, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._guard = guard
        self._accepted: socket.socket | None = None
        self._sent = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._accepted = self._guard.stranger(transport.get_extra_info("socket").fileno())
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        is_member = self._sent > MOST_SENT_TO_STRANGER
        if is_member or (self._accepted is not None and self._guard.may_send(self._accepted, len(data))):
            super().data_received(data)
        else:
            self.transport.abort()

    def count_sent(self, size: int) -> None:
        """Take note that the server's port has sent so many bytes to this peer."""
        self._sent += size
        if self._sent > MOST_SENT_TO_STRANGER and self._accepted is not None:
            self._guard.release(self._accepted)
            self._accepted = None


@asynccontextmanager
async def open_gateway(
    bind: str, server: str, tls: tuple[Path, Path] | None, origins: dict[str, str] | None = None
) -> AsyncIterator[str]:
    """Accept WebSockets on `bind`, at any path, and pass them on to the host:port `server`. Yields the bound address.

    `tls` is the files of a certificate and its key. Without, the port is plain, for a reverse proxy that ends TLS.
    `origins` is kept to lead from the address that `server` sees of each connection to the peer's.
    """
    origins = {} if origins is None else origins
    context = ServerCertificate(*tls).context if tls else None
    guard = GuardedSocket(_listen(bind))
    connections: set[ServerConnection] = set()

    async def pass_on(websocket: ServerConnection) -> None:
        connections.add(websocket)
        seen_as = ""
        try:
            reader, writer = await asyncio.open_connection(*host_and_port(server))
            seen_as = address_of(writer.get_extra_info("sockname"))
            origins[seen_as] = _origin_of(websocket, is_behind_proxy=tls is None)
            await carry(websocket, reader, writer, cast(_GatewayConnection, websocket).count_sent)
        except OSError as error:
            log.warning("cannot pass a WebSocket on to %s: %s", server, error)
        finally:
            connections.remove(websocket)
            origins.pop(seen_as, None)

    async with serve(
        pass_on,
        sock=guard,
        backlog=1024,
        ssl=context,
        open_timeout=MAX_SECONDS,
        server_header=None,
        create_connection=cast(type[ServerConnection], partial(_GatewayConnection, guard)),
        **OPTIONS,
    ):
        try:
            yield f"{bind.rpartition(':')[0]}:{guard.getsockname()[1]}"
        finally:  # the library would wait for each peer's goodbye
            guard.expel_all()
            for websocket in connections:
                cut(websocket)


def _origin_of(websocket: ServerConnection, *, is_behind_proxy: bool) -> str:
    """The peer's address, for people to read. A reverse proxy puts its client's last in X-Forwarded-For."""
    forwarded = websocket.request.headers.get_all("X-Forwarded-For") if is_behind_proxy and websocket.request else []
    with suppress(ValueError):
        return str(ipaddress.ip_address(",".join(forwarded).rpartition(",")[2].strip().partition("%")[0]))
    return address_of(websocket.remote_address) if websocket.remote_address else "an unknown address"


def _listen(bind: str) -> socket.socket:
    try:
        return listen(bind)
    except OSError as error:
        raise Error(f"cannot listen for WebSockets on {bind}: {why_not_listening(error)}") from None
