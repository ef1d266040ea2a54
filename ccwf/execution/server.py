"""The executor's end of its socket to the engine."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..logs.routing import route_logs
from ..protocol.messages import FromCode, LogLine
from ..tensors.buffers import MAX_SHARED
from ..tensors.copy_on_write import detach_copies
from .calls import FromExecutor
from .lent_file import LentFile
from .model_stream import encode_with_models, read_with_models, widen_buffer
from .socket_reader import SocketReader


class CallServer:
    """The loop of a process that runs a job's code: it reads a request, does the work, and replies.

    The work gets the main thread, which signal handlers and some GPU libraries insist on. The socket is all that the
    process is given, so it holds no keys and no connection to another machine.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        widen_buffer(self._socket)
        self._reader = SocketReader(self._socket, MAX_SHARED + 1)  # the models of a request, and a lent file
        self._writing = threading.Lock()
        self._pid = os.getpid()
        self.lent_file: LentFile | None = None
        """The file that came with the request which is being worked on."""

    def forward_logs(self) -> None:
        """Send this process's log entries to the engine."""
        route_logs(lambda level, event, fields: self.tell(LogLine(level, event, fields)))

    def tell(self, note: FromCode | LogLine) -> None:
        """Any thread may call this. It blocks, so the note is out before the caller can take the GIL for long."""
        if os.getpid() == self._pid:  # and not a fork of the job's code
            self._send(FromExecutor(note=note))

    def read(self, kind: Any) -> Any:
        """Wait for the engine's next message. Raises EOFError once the engine has no more."""
        mapped = []

        def next_descriptor() -> int:
            mapped.append(self._reader.descriptors.pop(0))
            return mapped[-1]

        try:
            return read_with_models(self._reader.fill, kind, next_descriptor=next_descriptor)
        finally:
            for descriptor in mapped:
                os.close(descriptor)

    def serve(self, kind: Any, work: Callable[[Any], object]) -> None:
        """Reply to each request of type `kind` with what `work` returns, until the engine has no more.

        `work` must copy what it keeps of a request's models: the engine may use their memory again after the reply.
        """
        while self._serve_one(kind, work):
            pass

    def _serve_one(self, kind: Any, work: Callable[[Any], object]) -> bool:
        """A method of its own, so that no variable keeps a model while the process waits for the next request."""
        try:
            request = self.read(kind)
        except EOFError:
            return False
        descriptor = self._reader.descriptors.pop() if self._reader.descriptors else None
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
            self.lent_file = LentFile(descriptor)
        reply = work(request)
        if os.getpid() != self._pid:  # a fork of the job's code has returned here, and must not reply too
            os._exit(0)
        del request
        detach_copies()
        self._send(FromExecutor(reply=reply), self.lent_file)
        self.lent_file = None
        if descriptor is not None:
            os.close(descriptor)
        return True

    def _send(self, message: FromExecutor[Any], lent_file: LentFile | None = None) -> None:
        parts = encode_with_models(message, lent_file=lent_file).parts
        with self._writing, suppress(OSError):  # if the engine is gone, the next `read` says so
            for part in parts:
                self._socket.sendall(part)
