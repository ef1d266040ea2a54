"""Frames on a stream between two processes of one machine: a length of 4 bytes, then that many bytes of MessagePack."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from ..errors import ProtocolError

if TYPE_CHECKING:
    import asyncio

LENGTH_BYTES = 4
_LONGEST = 2 ** (8 * LENGTH_BYTES) - 1

Fill: TypeAlias = Callable[[memoryview], None]
"""Fills a buffer with the next bytes of a stream, or raises EOFError."""


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(LENGTH_BYTES) + data


def read_frame(fill: Fill, limit: int = _LONGEST) -> memoryview:
    """Wait for the next frame, and return its content."""
    length = memoryview(bytearray(LENGTH_BYTES))
    fill(length)
    data = memoryview(bytearray(_checked(length, limit)))
    fill(data)
    return data


async def receive_frame(reader: asyncio.StreamReader, limit: int) -> bytes:
    """As `read_frame`, on a loop."""
    try:
        length = await reader.readexactly(LENGTH_BYTES)
        return await reader.readexactly(_checked(length, limit))
    except ConnectionError:
        raise EOFError from None


def fill_from(connection: socket.socket, buffer: memoryview) -> None:
    """The `Fill` of a blocking socket."""
    with suppress(ConnectionError):
        while buffer and (count := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
            buffer = buffer[count:]
    if buffer:
        raise EOFError


def _checked(length: bytes | memoryview, limit: int) -> int:
    size = int.from_bytes(length)
    if size > limit:
        raise ProtocolError(f"a message of {size:,} bytes is over the limit of {limit >> 20} MiB")
    return size
