"""The workers of the backend `pool`: processes on this machine. As a module, this is one of them."""

import asyncio
import functools
import gc
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from ...execution.connection import CallConnection
from ...execution.server import CallServer
from ...logs import log
from ...process.attend import attend
from ...process.child import spawn
from ...protocol.messages import FromCode, LogLine
from ..backend import Backend
from .dispatcher import CLOSE_PATIENCE, OpenSlot, Slot, WorkerDied
from .worker import Batch, PoolWorker, TaskResult, WorkerSetup

BUSY_PATIENCE = 0.2  # seconds for a worker that is stopped in a task, whose result nobody wants


@asynccontextmanager
async def local_workers(
    backend: Backend, setup: WorkerSetup, on_logged: Callable[[FromCode], None]
) -> AsyncIterator[list[OpenSlot]]:
    """Give a slot for each worker that this machine has room for."""
    environments = backend.local_slots(len(setup.order.sites))
    yield [functools.partial(_open, setup, environment, on_logged) for environment in environments]


@asynccontextmanager
async def _open(
    setup: WorkerSetup, environment: Mapping[str, str], on_logged: Callable[[FromCode], None]
) -> AsyncIterator[Slot]:
    def on_note(note: FromCode | LogLine) -> None:
        if not isinstance(note, LogLine):  # a worker writes its log entries to the sites' logs itself
            on_logged(note)

    async def run(batch: Batch) -> list[TaskResult]:
        child.patience = BUSY_PATIENCE
        try:
            results = await connection.request(batch)
        except EOFError:
            await asyncio.wait([attending])
            if connection.fault is not None:
                raise WorkerDied(f"the worker sent what cannot be read ({connection.fault})") from None
            raise WorkerDied(child.how_it_ended("the worker")) from None
        child.patience = CLOSE_PATIENCE
        return results

    async def attend_worker() -> None:
        try:
            await attend(child, connection.ended(), lambda line: log.info("a worker wrote: %s", line))
        finally:
            await connection.drain()

    async with spawn("ccwf.simulation.pool.local_workers", Path(setup.scratch), environment) as child:
        child.patience = BUSY_PATIENCE
        connection = CallConnection(child.socket, list[TaskResult], on_note)
        attending = asyncio.create_task(attend_worker())
        try:
            await connection.send(setup)
            yield run
        finally:
            attending.cancel()
            await asyncio.wait([attending])


def _main(server: CallServer) -> None:
    worker = PoolWorker(server.read(WorkerSetup), server.tell)
    server.serve(Batch, worker.run)
    worker.close()


if __name__ == "__main__":
    gc.freeze()  # the collector then skips the imported modules, which would be most of the work of exiting
    with suppress(EOFError):  # the job has ended before this worker was set up
        _main(CallServer(int(sys.argv.pop())))
