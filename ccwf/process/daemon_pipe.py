"""A child's end of the pipe to its daemon."""

import os
import select
import socket
import threading
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ..codec import decode
from ..logs.routing import route_logs
from ..protocol.messages import LogLine
from .pipe import frame


class DaemonPipe:
    """Writes block and work from any thread, so what `ctx.log` says is out before the caller takes the GIL again."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)
        self._writing = threading.Lock()
        self._pid = os.getpid()
        route_logs(lambda level, event, fields: self.tell(LogLine(level, event, fields)))

    def tell(self, message: Struct) -> None:
        if os.getpid() == self._pid:  # and not a fork of the job's code
            with self._writing, suppress(OSError):
                self.socket.sendall(frame(message))

    def has_message(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def read(self, kind: Any) -> Any:
        """Waits for a whole message, which the daemon writes in one go. Raises EOFError if the daemon is gone."""
        return decode(self._exactly(int.from_bytes(self._exactly(4))), kind)

    def _exactly(self, size: int) -> bytes:
        data = b""
        with suppress(ConnectionError):
            while len(data) < size and (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                data += more
        if len(data) < size:
            raise EOFError
        return data
