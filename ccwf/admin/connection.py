"""An admin's connection to the server."""

import asyncio
import math
import secrets
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import closing
from typing import Any, TypeVar

import zmq

from ..errors import Error, NotAuthorized, Unreachable
from ..kit.kit import Kit
from ..kit.server_route import route_to
from ..kit.settings import AdminSettings, load_settings
from ..protocol.requests import CALLS, RETURNS, FromAdmin
from ..wire.rpc import Rpc
from ..wire.sockets import SILENCE, ConnectionFailure, Curve, Dialler, new_context

T = TypeVar("T")
REPLY_PATIENCE = 180.0  # seconds for a reply; longer than the server itself waits for a site
POLL_PATIENCE = 60.0  # seconds for a patient request; longer than the server holds back a page of events


class Connection:
    """A connection over which any thread can put requests to the server. It dials again whenever it is cut.

    It runs an event loop in a thread of its own, so a caller may have a running loop too, as in a notebook, or none.
    A request fails once the server has been out of reach for `patience` seconds.
    """

    # These belong to the connection's event loop, so its thread sets them, before `__init__` returns.
    _loop: asyncio.AbstractEventLoop
    _dialler: Dialler
    _closing: asyncio.Event
    _changed: asyncio.Future[Any]
    """Done when the connection next comes up or goes down."""

    def __init__(self, kit: Kit, patience: float) -> None:
        self.identity = kit.identity
        self.kit_directory = kit.directory
        self.cuts = 0
        """How often a connection was lost. A request that was open at a cut may have reached the server twice."""
        self._server_key = kit.server_key
        self._patience = patience
        self._route = route_to(load_settings(kit.directory, AdminSettings).server or kit.server)
        self._failure: ConnectionFailure | None = SILENCE  # None while the connection is up
        self._since = time.monotonic()  # when the connection last came up or went down
        self._calls = Rpc(lambda data: self._dialler.send([data]))
        self._lock = threading.Lock()
        self._closed = False
        self._started: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, name="ccwf admin", daemon=True)
        self._thread.start()
        self._started.result()

    def ask(self, request: FromAdmin, *, patient: bool = False, until: float = math.inf) -> Any:
        """The server's reply. The request is sent again after each cut.

        A `patient` request waits for the server however long it is away. TimeoutError is raised at the monotonic
        time `until`.
        """
        return self.run(self.request(request, patient, until))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the connection's loop, where it may await `request`, and return its result."""
        with self._lock:
            if self._closed:
                work.close()
                raise Unreachable("this connection is closed. Call ccwf.connect again.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise Unreachable("the connection was closed.") from None
        finally:
            future.cancel()

    async def request(self, request: FromAdmin, patient: bool = False, until: float = math.inf) -> Any:
        """`ask`, for a coroutine on the connection's loop."""
        asked = time.monotonic()
        reply = asyncio.ensure_future(self._calls.ask(request, RETURNS.get(type(request))))
        try:
            while not reply.done():
                now = time.monotonic()
                failure = self._failure
                if failure is not None and failure.refused:
                    raise NotAuthorized(f"the server at {self._route} refused this kit: {failure}.")
                if failure is not None and failure.on_the_way and not self.cuts:
                    raise self._unreachable(failure)  # a route that has never worked will hardly mend by waiting
                if now >= until:
                    raise TimeoutError
                if failure is None:
                    due = max(asked, self._since) + (POLL_PATIENCE if patient else REPLY_PATIENCE)
                else:
                    due = math.inf if patient else max(asked, self._since) + self._patience
                if now < due:
                    left = min(due - now, until - now, 3600)
                    await asyncio.wait([reply, self._changed], timeout=left, return_when="FIRST_COMPLETED")
                    continue
                if failure is None:  # a firewall may have dropped the connection without a word
                    self._dialler.redial(SILENCE)
                if not patient:
                    raise self._unreachable(failure or SILENCE)
            return reply.result()
        finally:
            reply.cancel()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _unreachable(self, reason: ConnectionFailure) -> Unreachable:
        advice = " Check that it runs, and that this machine can reach its port." if reason == SILENCE else ""
        return Unreachable(f"cannot reach the server at {self._route}: {reason}.{advice}")

    def _main(self) -> None:
        try:
            asyncio.run(self._serve())
        except (Error, OSError, zmq.ZMQError) as error:
            self._closed = True
            if self._started.done():
                raise
            self._started.set_exception(Error(f"cannot open a connection: {str(error).rstrip('.')}."))

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._closing = asyncio.Event()
        self._changed = self._loop.create_future()
        curve = Curve(self.identity.curve, self._server_key)
        channel = f"{CALLS} {secrets.token_hex(8)}"  # of its own, since one kit may have many connections
        with new_context() as context:
            async with self._route.open():
                self._dialler = self._route.dial(
                    context, curve, channel, lambda frames: self._calls.receive(frames[0]), self._on_state
                )
                with closing(self._dialler):
                    self._started.set_result(None)
                    await self._closing.wait()

    def _on_state(self, failure: ConnectionFailure | None) -> None:
        was_up = self._failure is None
        if was_up or failure is None:
            self._since = time.monotonic()
        if was_up and failure is not None:
            self.cuts += 1
        self._failure = failure
        if failure is None:
            self._calls.repeat()
        self._changed.set_result(None)
        self._changed = self._loop.create_future()
