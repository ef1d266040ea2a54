"""The HTTP port for /metrics and /health.

It has threads of its own. So it can say that the daemon's loop is stuck, and nothing that a client does reaches that
loop, but for a few readings a second. prometheus_client's server has no /health, and no limit on its clients.
"""

import asyncio
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..errors import Error
from ..logs import log
from ..wire.tcp import joined, listen, why_not_listening
from .exposition import CONTENT_TYPE, as_metrics
from .readings import Reading

STUCK_AFTER = 5.0  # seconds without an answer of the daemon's loop. Prometheus waits 10 by default
MAX_CLIENTS = 32  # one more takes the place of the oldest, so idle connections lock nobody out
READING_PAUSE = 0.2  # seconds between two readings, at the least
CLOSE_DELAY = 0.1  # seconds that the port may take to close


@contextmanager
def open_endpoint(bind: str, read: Callable[[], Reading]) -> Iterator[str]:
    """Serve within the block, and yield the bound address. `read` is called on the loop that is running now."""
    try:
        port = listen(bind)
    except OSError as error:
        raise Error(f"cannot listen for metrics on {bind}: {why_not_listening(error)}") from None
    with _Endpoint(port, _SharedReadings(read)) as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=[CLOSE_DELAY], name="ccwf metrics").start()
        try:
            yield joined(*port.getsockname()[:2])
        finally:
            endpoint.shutdown()


class _SharedReadings:
    """The way from the clients' threads to the daemon's loop. Requests that wait at the same time share one reading."""

    def __init__(self, read: Callable[[], Reading]) -> None:
        self._loop = asyncio.get_running_loop()
        self._read = read
        self._lock = threading.Lock()
        self._latest: Future[Reading | None] | None = None
        self._next_due = 0.0

    def fresh(self) -> Reading | None:
        """Return a reading, or None if that has failed. Raises TimeoutError."""
        with self._lock:
            if self._latest is None or self._latest.done():
                self._latest = asyncio.run_coroutine_threadsafe(self._take(), self._loop)
            reading = self._latest
        return reading.result(STUCK_AFTER)

    async def _take(self) -> Reading | None:
        await asyncio.sleep(self._next_due - self._loop.time())
        try:
            return self._read()
        except Exception:
            log.exception("cannot take the daemon's metrics")
            return None
        finally:
            self._next_due = self._loop.time() + READING_PAUSE


class _Endpoint(ThreadingHTTPServer):
    """The standard library's server, on a port that is already open, and with a limit on its clients."""

    def __init__(self, port: socket.socket, readings: _SharedReadings) -> None:
        super().__init__(port.getsockname(), _Exchange, bind_and_activate=False)
        self.socket.close()
        self.socket = port
        self.readings = readings
        self._clients: list[socket.socket] = []  # the oldest first

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients = [*(client for client in self._clients if client.fileno() >= 0), request]
        if len(self._clients) > MAX_CLIENTS:
            with suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError | CancelledError):  # the client has left, or the daemon is stopping
            log.exception("cannot answer a request for metrics")


class _Exchange(BaseHTTPRequestHandler):
    """The one request on a connection, and its answer."""

    server: _Endpoint
    timeout = 15.0  # seconds for which a client may be silent

    def do_GET(self) -> None:
        status, body = self._answer(self.path.partition("?")[0])
        self.send_response_only(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, so that no client can fill the daemon's log."""

    def _answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path not in ("/metrics", "/health"):
            return HTTPStatus.NOT_FOUND, b"There are /metrics and /health.\n"
        try:
            reading = self.server.readings.fresh()
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"The daemon is stuck: no answer in {STUCK_AFTER:g} s.\n".encode()
        if reading is None:
            return HTTPStatus.INTERNAL_SERVER_ERROR, b"The daemon cannot take its metrics. Its log says why.\n"
        return HTTPStatus.OK, b"ok\n" if path == "/health" else as_metrics(reading)
