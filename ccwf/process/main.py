"""The entry point of a job process.

The job's code gets the main thread, which signal handlers and some GPU libraries insist on. The engine's loop runs
in a second thread, and serves peers while that code works.
"""

import asyncio
import faulthandler
import logging
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ..errors import Error, describe
from ..job.load import load_job
from ..trust.credentials import SERVER
from ..wire.lanes import SocketLanes
from ..wire.sockets import Curve
from ..workflow.protocol import WITHHELD, Died, Down, FromWorker, LogLine, Redial
from ..workflow.server_worker import ServerWorker
from ..workflow.site_worker import SiteWorker
from ..workflow.tasks import Job, Tasks
from ..workflow.worker import Place
from .pipe import Setup, frame, read_message

_log = logging.getLogger("ccwf.engine")


class MainThread:
    """Runs calls from the loop, one at a time."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._busy = False
        self.at_exit: Callable[[], None] = lambda: None

    async def call(self, function: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        self._calls.put((function, future))
        return await asyncio.wrap_future(future)

    def serve(self) -> None:
        while self._serve_one():
            pass
        self.at_exit()

    def stop(self) -> None:
        self._calls.put(None)
        if self._busy:  # nobody wants its result any more, and a thread cannot be cancelled
            os._exit(0)

    def _serve_one(self) -> bool:
        if (call := self._calls.get()) is None:
            return False
        function, future = call
        if future.set_running_or_notify_cancel():
            self._busy, pid = True, os.getpid()
            try:
                outcome = function()
                self._busy = False
                future.set_result(outcome)
            except BaseException as error:
                self._busy = False
                future.set_exception(error)
            if os.getpid() != pid:  # a fork of the job's code has returned here, where it has no loop
                os._exit(0)
        return True


class Daemon(logging.Handler):
    """Writes block and work from any thread, so what `ctx.log` says is out before the caller takes the GIL again."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)
        self._writing = threading.Lock()
        self._pid = os.getpid()

    def tell(self, message: FromWorker) -> None:
        if os.getpid() == self._pid:
            with self._writing, suppress(OSError):
                self.socket.sendall(frame(message))

    def emit(self, record: logging.LogRecord) -> None:
        self.tell(LogLine(record.levelno, self.format(record)[-100_000:].encode(errors="replace").decode()))

    def listen(self) -> asyncio.StreamReader:
        reader, loop = asyncio.StreamReader(), asyncio.get_running_loop()

        def on_readable() -> None:
            data = b""
            with suppress(ConnectionError):
                data = self.socket.recv(2**18)
            if data:
                reader.feed_data(data)
            else:
                loop.remove_reader(self.socket)
                reader.feed_eof()

        loop.add_reader(self.socket, on_readable)
        return reader


async def work(daemon: Daemon, main: MainThread) -> None:
    reader = daemon.listen()
    setup: Setup = await read_message(reader, Setup)
    credential, premises, directory = setup.credential, setup.premises, Path(setup.directory)
    folder = directory / "code"
    sys.path.insert(0, str(folder))
    try:
        spec = await main.call(lambda: load_job(folder, setup.overrides, setup.sites))
    except (Error, OSError) as error:
        _log.error("%s", describe(error))
        daemon.tell(Died(describe(error) if premises.share_errors else WITHHELD))
        return
    if premises.numbers_only and (texts := [k for k, v in spec.overrides.items() if not isinstance(v, int | float)]):
        rule = f"its policy (code) lets overrides change only numbers and booleans, and {texts[0]} is none"
        daemon.tell(Died(f"it refused the job: {rule}", refused=True))
        return
    job = Job(
        id=credential.job,
        folder=folder,
        sites=setup.sites,
        seed=spec.seed,
        model=spec.model,
        executor=spec.executor,
        params=spec.params,
        workflows=spec.workflows,
    )
    if spec.executor is not None:
        main.at_exit = spec.executor.close
    data = None if premises.data is None else Path(premises.data)
    tasks = Tasks(job, credential.site, data, directory, main.call, daemon.tell)
    place = Place(premises.unsealed, premises.weights_to_server, premises.share_errors)
    curve = Curve(credential.curve, premises.server_key)
    with closing(SocketLanes(premises.server, curve, premises.listen, premises.advertise)) as lanes:
        kind = ServerWorker if credential.site == SERVER else SiteWorker
        worker = kind(credential, lanes, tasks, place, daemon.tell)
        inbox: asyncio.Queue[Down] = asyncio.Queue()  # it holds no more than the server sends: a few per view

        async def next_message() -> Down:
            await lanes.connected.wait()  # a peer's first message would be lost until then
            return await inbox.get()

        async with asyncio.TaskGroup() as group:
            working = group.create_task(worker.run(next_message))
            with suppress(EOFError):
                while True:
                    message = await read_message(reader, Down)
                    lanes.redial() if isinstance(message, Redial) else inbox.put_nowait(message)
            working.cancel()


def _run_loop(daemon: Daemon, main: MainThread) -> None:
    try:
        with suppress(EOFError):
            asyncio.run(work(daemon, main))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    main.stop()


if __name__ == "__main__":
    faulthandler.enable()  # a crash in native code leaves its Python stack in the log
    _daemon, _main = Daemon(int(sys.argv.pop())), MainThread()
    _log.addHandler(_daemon)
    _log.setLevel(logging.DEBUG)
    _log.propagate = False
    threading.Thread(target=_run_loop, args=(_daemon, _main), name="ccwf", daemon=True).start()
    _main.serve()
