"""The socket between the host's job process and the ServerApp's process."""

import socket
import threading
from contextlib import suppress
from typing import Any

from ...execution.model_stream import encode_with_models, read_with_models, widen_buffer
from ...execution.socket_reader import SocketReader


class ServerAppPipe:
    """Either end of that socket. Both may send at any time, so each has a thread that only reads."""

    def __init__(self, end: socket.socket) -> None:
        end.set_inheritable(False)
        end.setblocking(True)
        widen_buffer(end)
        self._socket = end
        self._reader = SocketReader(end)
        self._writing = threading.Lock()

    def send(self, message: object) -> None:
        """Any thread may call this. If the other end has gone, `read` says so."""
        parts = encode_with_models(message).parts
        with self._writing, suppress(OSError):
            for part in parts:
                self._socket.sendall(part)

    def read(self, kind: Any) -> Any:
        """Wait for the next message. Raises EOFError once there is none."""
        return read_with_models(self._reader.fill, kind)

    def stop_reading(self) -> None:
        """Have `read` raise EOFError after what has arrived, even if a fork of the app still holds the other end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
