"""Reading the socket between the engine and an executor's process."""

import socket
from contextlib import suppress

from ..wire.framing import fill_from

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

    def _receive(self) -> bytes:
        data = b""
        with suppress(ConnectionError):
            if self._max_descriptors:
                data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_AHEAD, self._max_descriptors)
                self.descriptors += descriptors
            else:
                data = self._socket.recv(_READ_AHEAD)
        if not data:
            raise EOFError
        return data
