"""Limits on the connections to the server's WebSocket port that have not proven a key yet.

No limit goes by a peer's address, since behind a reverse proxy all peers have the same one.
"""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MAX_STRANGERS = 256
MAX_SECONDS = 15.0  # for the handshakes of TLS, the WebSocket and CURVE together
MAX_BYTES = 32 * 1024  # which leaves room for the headers that proxies add

# Seconds for which a stranger keeps its place, however many others come. It is as long as a site waits, or else sites
# that all dial at once, as after the server's restart, would push each other out before any had proven its key.
MIN_SECONDS = 8.0


@dataclass(slots=True)
class _Stranger:
    """An accepted connection that has not proven a key."""

    since: float
    deadline: asyncio.TimerHandle
    received: int = 0


class GuardedSocket(socket.socket):
    """A listening socket that keeps track of the connections that it accepts, until each has proven a key.

    It does so in `accept`, since neither asyncio nor the WebSocket library shows a connection before TLS is done.
    """

    def __init__(self, listening: socket.socket) -> None:
        super().__init__(fileno=listening.detach())
        self._loop = asyncio.get_running_loop()
        self._strangers: dict[socket.socket, _Stranger] = {}  # the oldest first

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        if not self._make_room():
            connection.close()
            raise ConnectionAbortedError  # which asyncio takes for a peer that has gone again
        deadline = self._loop.call_later(MAX_SECONDS, self._expel, connection)
        self._strangers[connection] = _Stranger(self._loop.time(), deadline)
        return connection, address

    def stranger(self, descriptor: int) -> socket.socket | None:
        """Return the connection with that descriptor, unless it has been expelled."""
        return next((connection for connection in self._strangers if connection.fileno() == descriptor), None)

    def may_send(self, connection: socket.socket, size: int) -> bool:
        """Count what a stranger has sent, and return whether it is still within its limits."""
        if (stranger := self._strangers.get(connection)) is None:
            return False
        stranger.received += size
        return stranger.received <= MAX_BYTES

    def release(self, connection: socket.socket) -> None:
        """End the limits on a connection."""
        if stranger := self._strangers.pop(connection, None):
            stranger.deadline.cancel()

    def expel_all(self) -> None:
        for connection in list(self._strangers):
            self._expel(connection)

    def _make_room(self) -> bool:
        """Free a place if all are taken. The oldest gives way, so that idle connections cannot keep members out."""
        if len(self._strangers) >= MAX_STRANGERS:
            for closed in [connection for connection in self._strangers if connection.fileno() < 0]:
                self.release(closed)
        if len(self._strangers) < MAX_STRANGERS:
            return True
        connection, oldest = next(iter(self._strangers.items()))
        if self._loop.time() - oldest.since < MIN_SECONDS:
            return False
        self._expel(connection)
        return True

    def _expel(self, connection: socket.socket) -> None:
        self.release(connection)
        with suppress(OSError):  # it is closed already
            connection.shutdown(socket.SHUT_RDWR)  # its transport, which owns it, then reads the end and closes it
