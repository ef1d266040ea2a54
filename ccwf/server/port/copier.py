"""Moving bytes from one socket to another."""

import fcntl
import os
import socket
import sys
from contextlib import suppress

MOST_AT_ONCE = 2**20  # bytes, and so the most that waits for a slow receiver. Linux lets a pipe hold this much


class Copier:
    """Moves bytes that nobody needs to see. On Linux they pass through a pipe, and are never copied at all."""

    def __init__(self) -> None:
        self._out, self._in = os.pipe()
        if sys.platform == "linux":
            with suppress(PermissionError):  # the user's pipes are at their limit, so this one moves less at a time
                fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, MOST_AT_ONCE)

    def close(self) -> None:
        os.close(self._out)
        os.close(self._in)

    def move(self, source: socket.socket, sink: socket.socket, most: int) -> tuple[int, bytes]:
        """Return how many bytes were read, which is 0 at the end, and those of them that `sink` has not taken."""
        most = min(most, MOST_AT_ONCE)
        if sys.platform != "linux":
            return _receive(source, most)
        try:
            size = left = os.splice(source.fileno(), self._in, most, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:  # splice never gets past TCP's urgent byte, although the socket stays readable
            return _receive(source, most)
        with suppress(OSError):  # the sink is full or closed, which shows again when the rest is sent
            while left:
                left -= os.splice(self._out, sink.fileno(), left, flags=os.SPLICE_F_NONBLOCK)
        return size, os.read(self._out, left) if left else b""


def _receive(source: socket.socket, most: int) -> tuple[int, bytes]:
    data = source.recv(most)
    return len(data), data
