"""Passing the bytes of one connection on to another, in both directions."""

import asyncio
import socket
from collections.abc import Callable
from typing import TypeAlias

from .zmtp import SIGNATURE

BUFFER_BYTES = 2**19  # at a time. It fits the processor's cache, and is the most that waits here for a slow receiver

_Filter: TypeAlias = Callable[[memoryview], memoryview | None]
"""Gives what is to be passed on of some bytes, or None to end the connection."""


class _Direction:
    """One direction of a `Passage`. It reads on only once its last bytes are taken, which slows a sender down."""

    def __init__(
        self, source: socket.socket, sink: socket.socket, buffer: memoryview, passed: _Filter, close: Callable[[], None]
    ) -> None:
        self._source = source
        self._sink = sink
        self._buffer = buffer
        self._passed = passed
        self._close = close
        self._loop = asyncio.get_running_loop()
        self._waiting = memoryview(b"")
        self._loop.add_reader(source, self._read)

    def send_later(self, data: bytes) -> None:
        self._waiting = memoryview(data)
        self._loop.remove_reader(self._source)
        self._loop.add_writer(self._sink, self._write)

    def _read(self) -> None:
        try:
            size = self._source.recv_into(self._buffer)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size or (data := self._passed(self._buffer[:size])) is None:
            self._close()
        elif rest := self._send(data):
            self.send_later(bytes(rest))

    def _write(self) -> None:
        if (rest := self._send(self._waiting)) is None:
            return
        self._waiting = rest or memoryview(b"")
        if not rest:
            self._loop.remove_writer(self._sink)
            self._loop.add_reader(self._source, self._read)

    def _send(self, data: memoryview) -> memoryview | None:
        """Return what the sink has not taken, or None if the connection has ended."""
        try:
            return data[self._sink.send(data) :]
        except BlockingIOError:
            return data
        except OSError:
            self._close()
            return None


class Passage:
    """A dialler's connection to the port, joined to one from the port to a listener. Either's end closes both."""

    def __init__(
        self,
        outer: socket.socket,
        inner: socket.socket,
        greeting: bytes,
        *,
        buffer: memoryview,
        allows: Callable[[memoryview], bool],
        on_closed: Callable[["Passage"], None],
    ) -> None:
        """`greeting` is what the dialler has sent so far, and `allows` checks the rest. All passages share `buffer`."""
        self._sockets = (outer, inner)
        self._on_closed = on_closed
        self._to_skip = len(SIGNATURE)
        _Direction(inner, outer, buffer, self._without_signature, self.close)
        _Direction(outer, inner, buffer, lambda data: data if allows(data) else None, self.close).send_later(greeting)

    @property
    def is_open(self) -> bool:
        return self._sockets[0].fileno() >= 0

    def close(self) -> None:
        if not self.is_open:
            return
        loop = asyncio.get_running_loop()
        for connection in self._sockets:
            loop.remove_reader(connection)
            loop.remove_writer(connection)
            connection.close()
        self._on_closed(self)

    def _without_signature(self, data: memoryview) -> memoryview:
        """The port has sent the start of the listener's greeting already."""
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        return data[skipped:]
