"""An admin's connection to the server. It has a loop in a thread of its own, so callers may have one too, or none."""

import asyncio
import secrets
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any, TypeVar

from ..errors import NotAuthorized, Unreachable
from ..kit.kit import Kit, read_settings
from ..kit.settings import AdminSettings
from ..server.requests import CALLS, RETURNS, FromAdmin
from ..wire.calls import Calls
from ..wire.sockets import Curve, Dialler, new_context

T = TypeVar("T")
REPLY_PATIENCE = 180.0  # beyond the longest that the server itself waits for a site


class Link:
    def __init__(self, kit: Kit, patience: float) -> None:
        self._kit, self._patience = kit, patience
        self._address = read_settings(kit, AdminSettings).server or kit.server
        self._failure: str | None = Dialler.SILENT
        self._down_since = time.monotonic()
        self._calls = Calls(lambda data: self._dialler.send([data]))
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="ccwf admin", daemon=True)
        self._thread.start()
        self._started.wait()

    def ask(self, request: FromAdmin, *, patient: bool = False, timeout: float | None = None) -> Any:
        """A request is repeated after a cut. A `patient` one waits for the server however long it is away."""
        return self.run(asyncio.wait_for(self.request(request, patient), timeout))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._thread.is_alive():
            work.close()
            raise Unreachable("this connection is closed. Call ccwf.connect again.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise Unreachable("the connection was closed.") from None
        finally:
            future.cancel()

    async def request(self, request: FromAdmin, patient: bool = False) -> Any:
        asked = time.monotonic()
        reply = asyncio.ensure_future(self._calls.ask(request, RETURNS.get(type(request))))
        try:
            while not reply.done():
                now, failure = time.monotonic(), self._failure
                if failure is not None and failure not in Dialler.PASSING:
                    raise NotAuthorized(f"the server at {self._address} refused this kit: {failure}.")
                due = asked + REPLY_PATIENCE if failure is None else max(asked, self._down_since) + self._patience
                if now >= due and not patient:
                    raise Unreachable(f"cannot reach the server at {self._address}: {failure or Dialler.SILENT}.")
                await asyncio.wait(
                    [reply, self._changed], timeout=None if patient else due - now, return_when="FIRST_COMPLETED"
                )
            return reply.result()
        finally:
            reply.cancel()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    async def _serve(self) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        self._changed: asyncio.Future[Any] = self._loop.create_future()
        curve, channel = Curve(self._kit.identity.curve, self._kit.server_key), f"{CALLS} {secrets.token_hex(8)}"
        self._started.set()
        with new_context() as context:
            self._dialler = Dialler(
                context, self._address, curve, channel, lambda f: self._calls.receive(f[0]), self._on_state
            )
            with closing(self._dialler):
                await self._closing.wait()

    def _on_state(self, failure: str | None) -> None:
        if self._failure is None:
            self._down_since = time.monotonic()
        self._failure = failure
        if failure is None:
            self._calls.repeat()
        self._changed.set_result(None)
        self._changed = self._loop.create_future()
