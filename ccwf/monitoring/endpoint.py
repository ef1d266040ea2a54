"""The HTTP port for /metrics and /health.

It has a thread and an event loop of its own. So it can say that the daemon's loop is stuck, and nothing that a client
does reaches that loop, but for a few readings a second.
"""

import asyncio
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus

from ..errors import Error
from ..logs import log
from ..wire.tcp import joined, listen, why_not_listening
from .exposition import CONTENT_TYPE, as_metrics
from .readings import Reading

STUCK_AFTER = 5.0  # seconds without an answer of the daemon's loop. Prometheus waits 10 by default
CLIENT_PATIENCE = 15.0  # seconds for a whole exchange
MAX_CLIENTS = 64  # one more takes the place of the oldest, so idle connections lock nobody out
MAX_REQUEST = 2**14  # bytes
READING_PAUSE = 0.2  # seconds between two readings, at the least
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^ ?]*)(?:\?\S*)? HTTP/1\.[01]\r\n")


@contextmanager
def open_endpoint(bind: str, read: Callable[[], Reading]) -> Iterator[str]:
    """Serve within the block, and yield the bound address. `read` is called on the loop that is running now."""
    try:
        port = listen(bind)
    except OSError as error:
        raise Error(f"cannot listen for metrics on {bind}: {why_not_listening(error)}") from None
    address = joined(*port.getsockname()[:2])
    endpoint = _Endpoint(_SharedReadings(asyncio.get_running_loop(), read))
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda _, context: log.warning("the port for metrics: %s", context["message"]))
    stop = asyncio.Event()
    thread = threading.Thread(target=loop.run_until_complete, args=[endpoint.serve(port, stop)], name="ccwf metrics")
    thread.start()
    try:
        yield address
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


class _SharedReadings:
    """The way from the endpoint's loop to the daemon's. Requests that wait at the same time share one reading."""

    def __init__(self, daemon_loop: asyncio.AbstractEventLoop, read: Callable[[], Reading]) -> None:
        self._daemon_loop = daemon_loop
        self._read = read
        self._latest: asyncio.Task[bytes | None] | None = None
        self._next_due = 0.0

    async def metrics(self) -> bytes | None:
        """Return the text of a fresh reading, or None if that has failed. Raises TimeoutError."""
        if self._latest is None or self._latest.done():
            self._latest = asyncio.create_task(self._take())
        async with asyncio.timeout(STUCK_AFTER):
            return await asyncio.shield(self._latest)

    async def _take(self) -> bytes | None:
        async def read() -> Reading:
            return self._read()

        loop = asyncio.get_running_loop()
        await asyncio.sleep(self._next_due - loop.time())
        try:
            return as_metrics(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(read(), self._daemon_loop)))
        except Exception:
            log.exception("cannot take the daemon's metrics")
            return None
        finally:
            self._next_due = loop.time() + READING_PAUSE


class _Endpoint:
    """An HTTP server that answers one GET or HEAD on each connection."""

    def __init__(self, readings: _SharedReadings) -> None:
        self._readings = readings
        self._clients: list[asyncio.Task[None]] = []  # the oldest first

    async def serve(self, port: socket.socket, stop: asyncio.Event) -> None:
        server = await asyncio.start_server(self._on_client, sock=port, limit=MAX_REQUEST)
        await stop.wait()
        server.close()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    def _on_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = asyncio.create_task(self._exchange(reader, writer))
        client.add_done_callback(lambda _: writer.transport.abort())
        self._clients = [*(other for other in self._clients if not other.done()), client]
        if len(self._clients) > MAX_CLIENTS:
            self._clients.pop(0).cancel()

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):  # TimeoutError is an OSError
            async with asyncio.timeout(CLIENT_PATIENCE):
                request = _REQUEST_LINE.match(await reader.readuntil(b"\r\n\r\n"))
                status, body = await self._answer(*request.groups()) if request else (HTTPStatus.BAD_REQUEST, b"")
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {CONTENT_TYPE}\r\n"
                    f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if request and request[1] == b"HEAD" else body))
                writer.close()
                await writer.wait_closed()

    async def _answer(self, method: bytes, path: bytes) -> tuple[HTTPStatus, bytes]:
        if path not in (b"/metrics", b"/health"):
            return HTTPStatus.NOT_FOUND, b"There are /metrics and /health.\n"
        if method not in (b"GET", b"HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b""
        try:
            metrics = await self._readings.metrics()
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"The daemon is stuck: no answer in {STUCK_AFTER:g} s.\n".encode()
        if metrics is None:
            return HTTPStatus.INTERNAL_SERVER_ERROR, b"The daemon cannot take its metrics. Its log says why.\n"
        return HTTPStatus.OK, b"ok\n" if path == b"/health" else metrics
