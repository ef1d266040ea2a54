"""The engine's end of the socket to a process that runs a job's code."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from ..logs import log
from ..protocol.messages import FromCode, LogLine
from .calls import FromExecutor
from .model_stream import SMALL_MESSAGE, Encoded, encode_with_models, read_with_models, widen_buffer
from .socket_reader import SocketReader

Reply = TypeVar("Reply")
_LAST_NOTES = 0.1  # seconds to read what a process has sent before it exited


class CallConnection(Generic[Reply]):
    """The client of a `CallServer`. It sends one request at a time, and never makes the loop wait for that process.

    A thread reads what comes back, and calls `on_note` itself. `directory` is where large models are received.
    """

    def __init__(
        self,
        end: socket.socket,
        reply_type: type[Reply],
        on_note: Callable[[FromCode | LogLine], None],
        directory: Path | None = None,
    ) -> None:
        self._socket = end
        self._socket.setblocking(True)
        widen_buffer(end)
        self._message_type = FromExecutor[reply_type]  # type: ignore[valid-type]
        self._on_note = on_note
        self._directory = directory
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._request: object = None
        """Held until its reply has come, so that the descriptors of its models stay open until they are sent."""
        self._reply: asyncio.Future[Reply | None] | None = None
        self._ended = asyncio.Event()
        threading.Thread(target=self._read, name="ccwf-calls", daemon=True).start()

    @property
    def busy(self) -> bool:
        return self._reply is not None

    async def send(self, message: object) -> None:
        """Send a message that gets no reply, before the first request."""
        await asyncio.to_thread(self._send, encode_with_models(message))

    async def request(self, message: object) -> Reply:
        """Raises EOFError if the process has gone. A request that has been sent is done even if this is cancelled."""
        encoded = encode_with_models(message, share=True)
        await self._turn.acquire()
        if self._ended.is_set():
            self._turn.release()
            raise EOFError
        self._request = message
        future: asyncio.Future[Reply | None] = self._loop.create_future()
        self._reply = future
        if sum(map(len, encoded.parts)) <= SMALL_MESSAGE:
            self._send(encoded)
        else:
            self._loop.run_in_executor(None, self._send, encoded)
        if (reply := await future) is None:
            raise EOFError
        return reply

    async def ended(self) -> None:
        """Wait until the process has closed its end, and all that it sent has been read."""
        await self._ended.wait()

    async def drain(self) -> None:
        """As `ended`, for a process that has exited. A fork of its code may hold the socket open for longer."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended(), _LAST_NOTES)
        finally:
            self._shut_down()
        await self.ended()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, encoded: Encoded) -> None:
        first, *rest = encoded.parts
        with suppress(OSError):  # the process is gone, which the reading thread notices
            sent = socket.send_fds(self._socket, [first], encoded.descriptors) if encoded.descriptors else 0
            for part in filter(len, (memoryview(first)[sent:], *rest)):
                self._socket.sendall(part)

    def _read(self) -> None:
        fill = SocketReader(self._socket).fill
        try:
            while True:
                self._pass_on(read_with_models(fill, self._message_type, directory=self._directory))
        except (EOFError, OSError):
            pass
        except Exception as error:
            log.error("cannot read what the executor's process sent: %s", error)
        self._shut_down()
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._end)

    def _pass_on(self, message: FromExecutor[Any]) -> None:
        if message.note is not None:
            self._on_note(message.note)
        else:
            self._loop.call_soon_threadsafe(self._finish_request, message.reply)

    def _finish_request(self, reply: Reply | None) -> None:
        if self._reply is None:
            return
        if not self._reply.cancelled():
            self._reply.set_result(reply)
        self._reply = None
        self._request = None
        self._turn.release()

    def _end(self) -> None:
        self._ended.set()
        self._finish_request(None)
