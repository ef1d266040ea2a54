"""One debugged run: the daemon's thread offers the job, and the caller's thread runs its engine."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, chdir, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...codec import decode, encode
from ...errors import Error
from ...logs.job_log import open_log
from ...process.attend import to_the_end
from ...process.daemon_pipe import DaemonPipe
from ...protocol.messages import LogLine
from ...trust.credentials import SERVER
from ...wire.framing import frame
from ..pool.engine_process import run_engine
from ..pool.launcher import AbortPool, JournalEntry, PooledRun, PoolSetup
from ..waiting import wait_for
from .debugger import noticing_quit
from .loop import DebugLoop, no_running_loop
from .sources import original_paths
from .surroundings import as_engine_process
from .worker import InlineWorkers


@dataclass(frozen=True)
class _Offer:
    """What the daemon's thread gives the caller's."""

    setup: PoolSetup
    socket: socket.socket
    """On which the daemon's messages come."""
    deliver: Callable[[JournalEntry | LogLine], None]
    """Gives the daemon a message, and returns when it has been stored and shown."""


class _EnginePipe(DaemonPipe):
    """The engine's pipe to a daemon in the same process. What the engine tells goes to a function."""

    def __init__(self, offer: _Offer, on_message: Callable[[JournalEntry | LogLine], None]) -> None:
        super().__init__(os.dup(offer.socket.fileno()))
        self._on_message = on_message
        self._thread = threading.get_ident()

    def tell(self, message: Struct) -> None:
        if threading.get_ident() == self._thread:  # and not a log entry of the daemon's own
            self._on_message(decode(encode(message), JournalEntry | LogLine))


class DebugSession:
    """The caller's side of a debugged run. `on_news` is called in its thread after each of the engine's events."""

    def __init__(self, folder: Path, workspace: Path, on_news: Callable[[], None]) -> None:
        self._folder = folder
        self._workspace = workspace
        self._on_news = on_news
        self._callers_directory = Path.cwd()
        self._workers = InlineWorkers(lambda: self._quit_by is not None)
        self._offer: _Offer | None = None
        self._offered: Future[None] = Future()
        self._engine_ended: Future[str | None] = Future()  # its result is the reason for an abort
        self._loop: asyncio.AbstractEventLoop | None = None
        self._quit_by: BaseException | None = None

    def make_run(self, *arguments: Any, **keywords: Any) -> PooledRun:
        """The daemon's side of the run, from the arguments of `PooledRun`."""
        return DebuggedRun(self, *arguments, **keywords)

    async def offer(self, offer: _Offer) -> str | None:
        """Wait, in the daemon's thread, until the engine has ended. Returns why, if the job is to be aborted."""
        self._offer = offer
        self._wake()
        return await asyncio.wrap_future(self._engine_ended)

    def serve(self, ended: Future[None]) -> None:
        """Run the engine once it is offered, and wait until the daemon has `ended`. Quitting is a KeyboardInterrupt."""
        reason: str | None = "it was interrupted"
        try:
            ended.add_done_callback(lambda _: self._wake())
            wait_for(self._offered)
            if self._offer is not None:
                self._run(self._offer)
            if isinstance(self._quit_by, Exception):
                reason = f"on_event raised {type(self._quit_by).__name__}"
            elif self._quit_by is None:
                reason = None
        finally:
            self._engine_ended.set_result(reason)
        wait_for(ended)
        if self._quit_by is not None:
            raise self._quit_by

    def _wake(self) -> None:
        with suppress(InvalidStateError):
            self._offered.set_result(None)

    def _run(self, offer: _Offer) -> None:
        setup = offer.setup
        environment = setup.backend.debug_environment(len(setup.order.sites))
        with ExitStack() as stack:
            stack.enter_context(no_running_loop())
            stack.enter_context(original_paths(self._folder, self._workspace))
            stack.enter_context(as_engine_process(Path(setup.directory, "code"), environment))
            pipe = _EnginePipe(offer, partial(self._pass_on, offer))
            stack.callback(pipe.close)
            self._loop = stack.enter_context(asyncio.Runner(loop_factory=DebugLoop)).get_loop()
            self._loop.set_exception_handler(self._on_loop_error)
            stack.enter_context(noticing_quit(self._folder, lambda: self._quit(KeyboardInterrupt())))
            try:  # not by the runner, whose own handling of Ctrl-C would wait for the job's function to return
                self._loop.run_until_complete(run_engine(setup, pipe, self._workers))
            except BaseException:
                if self._quit_by is None:
                    raise

    def _pass_on(self, offer: _Offer, message: JournalEntry | LogLine) -> None:
        if isinstance(message, LogLine):
            if not self._workers.busy and self._quit_by is None:  # a worker writes to the sites' logs itself
                offer.deliver(message)
        elif self._quit_by is None:
            offer.deliver(message)
            asyncio.get_running_loop().call_soon(self._tell_news)
        elif message.ledger is not None:  # the engine would wait for it to be stored
            raise asyncio.CancelledError

    def _tell_news(self) -> None:
        try:
            with chdir(self._callers_directory), no_running_loop():
                self._on_news()
        except BaseException as error:
            self._quit(error)

    def _quit(self, cause: BaseException) -> None:
        """End the engine as if its process had been killed: nothing more of it runs or is stored."""
        if self._quit_by is None:
            self._quit_by = cause
            for task in asyncio.all_tasks(self._loop):
                task.cancel()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if self._quit_by is None:
            loop.default_exception_handler(context)


class DebuggedRun(PooledRun):
    """The daemon's side of a debugged run: it offers the job to the `session`, where others start a process."""

    def __init__(self, session: DebugSession, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._session = session

    async def _start_engine(self, setup: PoolSetup) -> str:
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours, theirs, open_log(Path(setup.directory), SERVER, self.order.job, setup.max_log_mib) as job_log:

            def tell(message: Struct) -> None:
                ours.sendall(frame(encode(message)))

            async def take(message: JournalEntry | LogLine) -> None:
                self._on_message(tell, job_log, message)

            def deliver(message: JournalEntry | LogLine) -> None:
                """Waiting for the daemon keeps its lines of progress from landing on a debugger's prompt."""
                try:
                    asyncio.run_coroutine_threadsafe(take(message), loop).result()
                except OSError as error:
                    raise Error(f"cannot store the job's progress: {error}") from None

            async def wait() -> None:
                if reason := await self._session.offer(_Offer(decode(encode(setup), PoolSetup), theirs, deliver)):
                    self.abort(reason)

            self._tell = tell
            waiting = asyncio.create_task(wait())
            try:
                ends: list[asyncio.Future[Any]] = [waiting, self._aborted]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._tell = None
                if not waiting.done():
                    tell(AbortPool(self._aborted.result() if self._aborted.done() else "the simulation has ended"))
                await to_the_end(waiting)
        return "its engine has ended"
