"""The engine's end of the socket to a process that runs a job's code."""

import asyncio
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from ..errors import outline
from ..logs import log
from ..protocol.messages import FromCode, LogLine
from .calls import FromExecutor
from .model_stream import SMALL_MESSAGE, Encoded, encode_with_models, read_with_models, widen_buffer
from .reply_files import ReplyFiles
from .socket_reader import SocketReader

Reply = TypeVar("Reply")
_LAST_NOTES = 0.1  # seconds to read what a process has sent before it exited


class CallConnection(Generic[Reply]):
    """The client of a `CallServer`. It sends one request at a time, and never makes the loop wait for that process.

    The loop itself reads a small message, which saves a switch of threads. A thread reads one that has not arrived
    whole, and puts its large models into `files`.
    """

    def __init__(
        self,
        end: socket.socket,
        reply_type: type[Reply],
        on_note: Callable[[FromCode | LogLine], None],
        files: ReplyFiles | None = None,
    ) -> None:
        self._socket = end
        self._socket.setblocking(True)
        widen_buffer(end)
        self._reading_end = end.dup()  # the loop must not watch a descriptor that its owner may close at any time
        self._reader = SocketReader(self._reading_end)
        self._read_message = partial(read_with_models, kind=FromExecutor[reply_type])  # type: ignore[valid-type]
        self._read_small_message = partial(self._read_message, only_small=True)
        self._on_note = on_note
        self._files = files
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._request: object = None
        """Held until its reply has come, so that the descriptors of its models stay open until they are sent."""
        self._reply: asyncio.Future[Reply | None] | None = None
        self._ended = asyncio.Event()
        self.fault: str | None = None
        """Why this end has closed the socket, if it could not read a message. The text may leave the site."""
        self._loop.add_reader(self._reading_end, self._on_readable)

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
        if encoded.descriptors and self._files is not None:  # a large model goes out, so one may come back
            encoded.descriptors.extend(self._files.lend())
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
                async with asyncio.timeout(_LAST_NOTES):
                    await self.ended()
        finally:
            self._shut_down()
        await self.ended()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._reading_end.shutdown(socket.SHUT_RDWR)

    def _send(self, encoded: Encoded) -> None:
        first, *rest = encoded.parts
        with suppress(OSError):  # the process is gone, which the reading side notices
            sent = socket.send_fds(self._socket, [first], encoded.descriptors) if encoded.descriptors else 0
            for part in filter(len, (memoryview(first)[sent:], *rest)):
                self._socket.sendall(part)

    def _on_readable(self) -> None:
        try:
            self._reader.receive_waiting()
        except (EOFError, OSError) as error:
            self._end(error)
            return
        self._take_buffered_messages()

    def _take_buffered_messages(self, first: FromExecutor[Any] | None = None) -> None:
        """Pass on `first` and the small messages that have arrived whole, and leave any other to a thread."""
        try:
            if first is not None:
                self._pass_on(first)
            while self._reader.has_bytes:
                if (message := self._reader.read_if_whole(self._read_small_message)) is None:
                    self._loop.remove_reader(self._reading_end)
                    threading.Thread(target=self._wait_for_message, name="ccwf-calls", daemon=True).start()
                    return
                self._pass_on(message)
        except Exception as error:
            self._end(error)

    def _wait_for_message(self) -> None:
        """Read the rest of one message, in a thread, and hand the socket back to the loop."""
        try:
            then = partial(self._go_on_after, self._read_message(self._reader.fill, files=self._files))
        except Exception as error:
            then = partial(self._end, error)
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(then)

    def _go_on_after(self, message: FromExecutor[Any]) -> None:
        self._loop.add_reader(self._reading_end, self._on_readable)
        self._take_buffered_messages(first=message)

    def _pass_on(self, message: FromExecutor[Any]) -> None:
        if message.note is not None:
            self._on_note(message.note)
        else:
            self._finish_request(message.reply)

    def _finish_request(self, reply: Reply | None) -> None:
        if self._reply is None:
            return
        if not self._reply.cancelled():
            self._reply.set_result(reply)
        self._reply = None
        self._request = None
        self._turn.release()

    def _end(self, cause: Exception) -> None:
        if not isinstance(cause, EOFError | OSError):
            log.error("cannot read what the executor's process sent: %s", cause)
            self.fault = outline(cause)
        self._loop.remove_reader(self._reading_end)
        self._shut_down()
        self._reading_end.close()
        self._ended.set()
        self._finish_request(None)
