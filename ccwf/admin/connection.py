"""An admin's connection to the server. It has a loop in a thread of its own, so callers may have one too, or none."""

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
from ..kit.settings import AdminSettings, load_settings
from ..protocol.requests import CALLS, RETURNS, FromAdmin
from ..wire.rpc import Rpc
from ..wire.sockets import SILENCE, ConnectionFailure, Curve, Dialler, new_context

T = TypeVar("T")
REPLY_PATIENCE = 180.0  # beyond the longest that the server itself waits for a site
POLL_PATIENCE = 60.0  # beyond the longest that it holds back a page of events


class Connection:
    def __init__(self, kit: Kit, patience: float) -> None:
        self.identity = kit.identity
        self.kit_directory = kit.directory
        self.cuts = 0
        """How often a connection was lost. A request that was open at a cut may have reached the server twice."""
        self._server_key, self._patience = kit.server_key, patience
        self._address = load_settings(kit.directory, AdminSettings).server or kit.server
        self._failure: ConnectionFailure | None = SILENCE
        self._since = time.monotonic()  # when the connection last came up or went down
        self._calls = Rpc(lambda data: self._dialler.send([data]))
        self._lock, self._closed = threading.Lock(), False
        self._started: Future[None] = Future()
        self._thread = threading.Thread(target=self._main, name="ccwf admin", daemon=True)
        self._thread.start()
        self._started.result()

    def ask(self, request: FromAdmin, *, patient: bool = False, until: float = math.inf) -> Any:
        """A request is repeated after a cut. A `patient` one waits for the server however long it is away."""
        return self.run(self.request(request, patient, until))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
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
        """Raises TimeoutError at the monotonic time `until`."""
        asked = time.monotonic()
        reply = asyncio.ensure_future(self._calls.ask(request, RETURNS.get(type(request))))
        try:
            while not reply.done():
                now, failure = time.monotonic(), self._failure
                if failure is not None and failure.refused:
                    raise NotAuthorized(f"the server at {self._address} refused this kit: {failure}.")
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
        return Unreachable(f"cannot reach the server at {self._address}: {reason}.{advice}")

    def _main(self) -> None:
        try:
            asyncio.run(self._serve())
        except (OSError, zmq.ZMQError) as error:
            self._closed = True
            if self._started.done():
                raise
            self._started.set_exception(Error(f"cannot open a connection: {error}."))

    async def _serve(self) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        self._changed: asyncio.Future[Any] = self._loop.create_future()
        curve, channel = Curve(self.identity.curve, self._server_key), f"{CALLS} {secrets.token_hex(8)}"
        with new_context() as context:
            self._dialler = Dialler(
                context, self._address, curve, channel, lambda f: self._calls.receive(f[0]), self._on_state
            )
            with closing(self._dialler):
                self._started.set_result(None)
                await self._closing.wait()

    def _on_state(self, failure: ConnectionFailure | None) -> None:
        if failure is None or self._failure is None:
            self._since = time.monotonic()
            self.cuts += failure is not None
        self._failure = failure
        if failure is None:
            self._calls.repeat()
        self._changed.set_result(None)
        self._changed = self._loop.create_future()
