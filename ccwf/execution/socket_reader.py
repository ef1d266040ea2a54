"""Reading the socket between the engine and an executor's process."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..wire.framing import Fill, fill_from

T = TypeVar("T")
_READ_AHEAD = 2**16  # bytes


class SocketReader:
    """A buffer in front of a blocking socket, so that a small message takes one system call and not one for each part.

    It accepts up to `max_descriptors` with the first byte of a message. The caller closes those in `descriptors`.
    """

    def __init__(self, end: socket.socket, max_descriptors: int = 0) -> None:
        self.descriptors: list[int] = []
        self._socket = end
        self._max_descriptors = max_descriptors
        self._ahead = memoryview(b"")

    @property
    def has_bytes(self) -> bool:
        """Whether bytes have been received that are not read yet."""
        return bool(self._ahead)

    def receive_waiting(self) -> None:
        """Put the bytes that have arrived, if any, into the empty buffer. Raises EOFError at the end of the stream."""
        with suppress(BlockingIOError):
            self._ahead = memoryview(self._receive(socket.MSG_DONTWAIT))

    def read_if_whole(self, read: Callable[[Fill], T]) -> T | None:
        """Have `read` take a message from the buffer alone. If it needs more, return None and leave all as it was."""
        before = self._ahead

        def fill_from_buffer(buffer: memoryview) -> None:
            if len(buffer) > len(self._ahead):
                raise BlockingIOError
            self.fill(buffer)

        try:
            return read(fill_from_buffer)
        except BlockingIOError:
            self._ahead = before
            return None

    def fill(self, buffer: memoryview) -> None:
        """Fill `buffer` with the next bytes, or raise EOFError."""
        while buffer:
            if not self._ahead:
                if len(buffer) >= _READ_AHEAD:
                    fill_from(self._socket, buffer)
                    return
                self._ahead = memoryview(self._receive())
            count = min(len(buffer), len(self._ahead))
            buffer[:count] = self._ahead[:count]
            buffer = buffer[count:]
            self._ahead = self._ahead[count:]

    def _receive(self, flags: int = 0) -> bytes:
        data = b""
        with suppress(ConnectionError):
            if self._max_descriptors:
                data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_AHEAD, self._max_descriptors, flags)
                self.descriptors += descriptors
            else:
                data = self._socket.recv(_READ_AHEAD, flags)
        if not data:
            raise EOFError
        return data
