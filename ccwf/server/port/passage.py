"""Passing the bytes of one connection on to another, in both directions."""

import asyncio
import socket
from collections.abc import Callable
from typing import Protocol

from .copier import Copier

_SEEN_AT_ONCE = 2**14  # bytes


class StreamFilter(Protocol):
    """What decides which bytes of one direction are passed on."""

    unseen: int
    """How many of the next bytes may pass without `passed`. Whoever passes them subtracts them."""

    def passed(self, data: bytes) -> bytes | None:
        """Return what is to be passed on of the next bytes, or None to end the connection."""


class _Direction:
    """One direction of a `Passage`. It reads on only once its last bytes are taken, which slows a sender down."""

    def __init__(
        self,
        source: socket.socket,
        sink: socket.socket,
        stream: StreamFilter,
        copier: Copier,
        close: Callable[[], None],
    ) -> None:
        self._source = source
        self._sink = sink
        self._stream = stream
        self._copier = copier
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
            rest = self._move_unseen() if self._stream.unseen else self._move_seen()
        except BlockingIOError:
            return
        except OSError:
            rest = None
        if rest is None:
            self._close()
        elif rest:
            self.send_later(rest)

    def _move_unseen(self) -> bytes | None:
        """Return what the sink has not taken, or None if the connection is to end. So does `_move_seen`."""
        size, rest = self._copier.move(self._source, self._sink, self._stream.unseen)
        self._stream.unseen -= size
        return rest if size else None

    def _move_seen(self) -> bytes | None:
        if not (received := self._source.recv(_SEEN_AT_ONCE)) or (data := self._stream.passed(received)) is None:
            return None
        return data[self._send(data) :]

    def _write(self) -> None:
        try:
            self._waiting = self._waiting[self._send(self._waiting) :] or memoryview(b"")
        except OSError:
            self._close()
            return
        if not self._waiting:
            self._loop.remove_writer(self._sink)
            self._loop.add_reader(self._source, self._read)

    def _send(self, data: bytes | memoryview) -> int:
        try:
            return self._sink.send(data)
        except BlockingIOError:
            return 0


class Passage:
    """A dialler's connection to the port, joined to one from the port to a listener. Either's end closes both."""

    def __init__(
        self,
        outer: socket.socket,
        inner: socket.socket,
        greeting: bytes,
        *,
        inwards: StreamFilter,
        outwards: StreamFilter,
        copier: Copier,
        on_closed: Callable[["Passage"], None],
    ) -> None:
        """`greeting` is what the dialler has sent so far."""
        self._sockets = (outer, inner)
        self._on_closed = on_closed
        _Direction(inner, outer, outwards, copier, self.close)
        _Direction(outer, inner, inwards, copier, self.close).send_later(greeting)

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
