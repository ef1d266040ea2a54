"""The one worker of a debugged job. It runs each call in the engine's own thread, which waits meanwhile."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from ...execution.calls import Call, Outcome
from ...execution.model_stream import from_bytes_with_models, to_bytes_with_models
from ...logs.routing import Field, route_logs
from ...protocol.messages import FromCode
from ..backend import Backend
from ..pool.dispatcher import OpenSlot, Slot
from ..pool.worker import Batch, PoolWorker, TaskResult, WorkerSetup
from .loop import no_running_loop
from .surroundings import keeping_surroundings


class DebugWorker(PoolWorker):
    """A worker that leaves stdout to the job's code and its debugger, and runs nothing once that has been quit."""

    def __init__(self, setup: WorkerSetup, has_quit: Callable[[], bool]) -> None:
        self._has_quit = has_quit
        self._thread = threading.get_ident()
        super().__init__(setup)

    def leave(self) -> None:
        """Take the job's modules out of this process until the next call."""
        self._copies.leave()

    def _run(self, call: Call, lost_variables: bool) -> Outcome:
        return Outcome(error="it was interrupted") if self._has_quit() else super()._run(call, lost_variables)

    def _route_logs(self) -> None:
        """Do nothing. The process is the caller's, so only `_capturing` routes them."""

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        with route_logs(self._log_entry):
            yield

    def _log_entry(self, level: int, event: str, fields: dict[str, Field]) -> None:
        if level >= logging.WARNING and threading.get_ident() == self._thread:
            self._print_entry(level, event, fields)


class InlineWorkers:
    """What `local_workers` is to the pool: it gives the engine one slot, whose worker is a `DebugWorker`."""

    def __init__(self, has_quit: Callable[[], bool]) -> None:
        self._has_quit = has_quit
        self.busy = False
        """Whether the thread is in the worker, and not in the engine."""

    @asynccontextmanager
    async def __call__(
        self, backend: Backend, setup: WorkerSetup, on_logged: Callable[[FromCode], None]
    ) -> AsyncIterator[list[OpenSlot]]:
        yield [lambda: self._open(setup)]

    @asynccontextmanager
    async def _open(self, setup: WorkerSetup) -> AsyncIterator[Slot]:
        engines_folder = Path(setup.server_directory, "code")
        with self._apart_from(engines_folder):
            worker = DebugWorker(setup, self._has_quit)
            worker.leave()

        async def run(batch: Batch) -> list[TaskResult]:
            await asyncio.sleep(0)  # the engine passes on what it has, before it is held up again
            # Both ways go through bytes, so that the job's code shares no memory with the engine.
            batch = from_bytes_with_models(to_bytes_with_models(batch), Batch)
            with self._apart_from(engines_folder):
                try:
                    reply = to_bytes_with_models(worker.run(batch))
                finally:
                    worker.leave()
            results: list[TaskResult] = from_bytes_with_models(reply, list[TaskResult])
            return results

        try:
            yield run
        finally:
            with self._apart_from(engines_folder):
                worker.close()
                worker.leave()

    @contextmanager
    def _apart_from(self, engines_folder: Path) -> Iterator[None]:
        """Put the engine's loop and its own copy of the job's modules out of reach."""
        self.busy = True
        try:
            with keeping_surroundings(engines_folder), no_running_loop():
                yield
        finally:
            self.busy = False
