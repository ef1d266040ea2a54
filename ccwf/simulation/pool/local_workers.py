"""The workers of the backend `pool`: processes on this machine. As a module, this is one of them."""

import asyncio
import functools
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from ...codec import decode, encode
from ...logs import log
from ...process.child import Child, spawn
from ...protocol.messages import FromCode
from ..backend import Backend
from .dispatcher import CLOSE_PATIENCE, OpenSlot, Slot, WorkerDied
from .worker import PoolWorker, WorkerSetup

_LOGGED, _RESULTS = b"L", b"R"
BUSY_PATIENCE = 0.2  # seconds for a worker that is stopped in a task, whose result nobody wants


@asynccontextmanager
async def local_workers(
    backend: Backend, workshop: WorkerSetup, on_logged: Callable[[FromCode], None]
) -> AsyncIterator[list[OpenSlot]]:
    environments = backend.local_slots(len(workshop.order.sites))
    yield [functools.partial(_open, workshop, environment, on_logged) for environment in environments]


@asynccontextmanager
async def _open(
    workshop: WorkerSetup, environment: Mapping[str, str], on_logged: Callable[[FromCode], None]
) -> AsyncIterator[Slot]:
    async def run(batch: bytes) -> bytes:
        child.patience = BUSY_PATIENCE
        child.writer.writelines([len(batch).to_bytes(8), batch])
        try:
            while True:
                head = await child.reader.readexactly(9)
                data = await child.reader.readexactly(int.from_bytes(head[1:]))
                if head[:1] == _RESULTS:
                    child.patience = CLOSE_PATIENCE
                    return data
                on_logged(decode(data, FromCode))
        except (EOFError, ConnectionError):
            await child.stop()
            raise WorkerDied(child.how_it_ended().replace("job process", "worker")) from None

    async with spawn("ccwf.simulation.pool.local_workers", Path(workshop.scratch), environment) as child:
        child.writer.write(len(setup := encode(workshop)).to_bytes(8) + setup)
        child.patience = BUSY_PATIENCE
        helpers = [asyncio.create_task(_pass_on_output(child)), asyncio.create_task(_notice_exit(child))]
        try:
            yield run
        finally:
            await child.stop()
            for helper in helpers:
                helper.cancel()


async def _pass_on_output(child: Child) -> None:
    while data := await child.output.read(2**14):
        log.info("a worker wrote: %s", data.decode(errors="replace"))


async def _notice_exit(child: Child) -> None:
    await child.process.wait()
    child.writer.transport.abort()  # a process that it forked may hold the pipe open


def _work(pipe: socket.socket) -> None:
    source, writing = pipe.makefile("rb"), threading.Lock()

    def read() -> bytes:
        return source.read(int.from_bytes(source.read(8)))

    def write(kind: bytes, data: bytes) -> None:
        with writing:
            pipe.sendall(kind + len(data).to_bytes(8))
            pipe.sendall(data)

    pipe.set_inheritable(False)
    bench = PoolWorker(decode(read(), WorkerSetup), lambda logged: write(_LOGGED, encode(logged)))
    while batch := read():
        write(_RESULTS, bench.run(batch))
    bench.close()


if __name__ == "__main__":
    _work(socket.socket(fileno=int(sys.argv.pop())))
