"""Carrying the bytes of a local stream through a WebSocket, in both directions. Both ends do the same."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from websockets.asyncio.connection import Connection
from websockets.exceptions import ConnectionClosed

MAX_MESSAGE = 64 * 1024
HEARTBEAT = 10.0  # seconds with nothing to send, after which an empty message keeps proxies from closing the connection
MAX_SILENCE = 40.0  # seconds of waiting for a message, after which the other end counts as dead

# The library's log would hold frames and strangers' tracebacks. Failures are worded by the callers instead.
_NO_LOG = logging.Logger(__name__)
_NO_LOG.disabled = True

OPTIONS: dict[str, Any] = {
    "compression": None,  # the bytes are encrypted, so they do not shrink
    "max_size": MAX_MESSAGE,
    "max_queue": 8,
    "write_limit": 2 * MAX_MESSAGE,
    # The library's pings wait in line behind the data, so they would end a healthy connection with a slow reader.
    "ping_interval": None,
    "logger": _NO_LOG,
}
"""The arguments that the library's client and server share."""


async def carry(
    websocket: Connection,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    on_read: Callable[[int], None] = lambda size: None,
) -> None:
    """Carry bytes until either side ends, and then close both. `on_read` hears the size of each piece from `reader`.

    Neither direction reads on before its last piece has been taken, so a slow receiver slows its sender down.
    """
    try:
        _send_without_delay(websocket)
        async with asyncio.TaskGroup() as group:
            directions = [
                group.create_task(_send(reader, websocket, on_read)),
                group.create_task(_receive(websocket, writer)),
            ]
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            for direction in directions:
                direction.cancel()
        writer.close()
        # What was sent last, such as a refusal, must still arrive. The library waits without a limit for a full buffer.
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT):
                await websocket.close()
    finally:
        writer.close()
        cut(websocket)


def cut(websocket: Connection) -> None:
    """End the connection without a goodbye, and drop what is still to be sent."""
    if not websocket.connection_lost_waiter.done():  # asyncio's `abort` can raise on a transport that has closed
        websocket.transport.abort()


def _send_without_delay(websocket: Connection) -> None:
    """Turn Nagle's algorithm off. asyncio does so only for sockets of its own, and not for a SOCKS proxy's."""
    if (connection := websocket.transport.get_extra_info("socket")) is not None:
        with suppress(OSError):  # it is closed already
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


async def _send(reader: asyncio.StreamReader, websocket: Connection, on_read: Callable[[int], None]) -> None:
    with suppress(ConnectionClosed, OSError):
        while True:
            try:
                async with asyncio.timeout(HEARTBEAT):
                    piece = await reader.read(MAX_MESSAGE)
            except TimeoutError:
                await websocket.send(b"")
                continue
            if not piece:
                return
            on_read(len(piece))
            await websocket.send(piece)


async def _receive(websocket: Connection, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionClosed, OSError):  # TimeoutError is an OSError
        while True:
            async with asyncio.timeout(MAX_SILENCE):
                piece = await websocket.recv(decode=False)
            writer.write(piece)
            await writer.drain()
