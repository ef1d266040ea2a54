"""The entry point of a job process.

The job's code gets the main thread, which signal handlers and some GPU libraries insist on. The engine's loop runs
in a second thread, and serves peers while that code works.
"""

import asyncio
import faulthandler
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import Error, NotAuthorized
from ..execution.disclosure import Disclosure
from ..execution.user_code import Call, Outcome, UserCode
from ..job.load import load_job
from ..job.orders import job_of
from ..logs import log
from ..protocol.messages import Died, Down, Redial
from ..protocol.policy import check_approved_code
from ..runtime.server_role import ServerRole
from ..runtime.site_role import SiteRole
from ..runtime.task_runner import TaskRunner
from ..trust.credentials import SERVER
from ..wire.lanes import SocketLanes
from ..wire.peers import SealedPeers
from ..wire.sockets import Curve
from .daemon_pipe import DaemonPipe
from .environment import return_free_memory
from .pipe import Setup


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
            log.warning("the job's code was still working, and was stopped")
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


async def work(daemon: DaemonPipe, main: MainThread) -> None:
    setup: Setup = daemon.read(Setup)
    credential = setup.credential
    site = setup.site
    directory = Path(setup.directory)
    folder = directory / "code"
    sys.path.insert(0, str(folder))
    disclosure = Disclosure(
        share_logs=site.rules.share_logs, job=credential.job, data=site.data, deployed=site.deployed
    )
    try:
        spec = await main.call(lambda: load_job(folder, setup.overrides, setup.sites, started=True))
    except (Error, OSError) as error:
        daemon.tell(Died(disclosure.put_in_words(error)))
        return
    try:
        check_approved_code(
            site.rules,
            ordered_name=setup.name,
            name=setup.name if spec.name == folder.name else spec.name,  # a job with no name gets its folder's
            overrides=spec.overrides,
            replaced=spec.replaced_more_than_numbers,
        )
    except NotAuthorized as error:
        daemon.tell(Died(f"it refused the job: {error}", refused=True))
        return
    job = replace(job_of(spec, credential.job, setup.sites), attempt=setup.attempt, bundle=setup.bundle)
    data = None if site.data is None else Path(site.data)
    code = UserCode(job, lambda _: (data, directory), daemon.tell, disclosure, table_settings=site.table)

    def run(call: Call) -> Outcome:
        if spec.executor is not None:  # the first call loads it
            main.at_exit = spec.executor.close
        outcome = code.run(call)
        if call.task not in ("load", "train", "evaluate"):  # and so its memory is not needed in every round
            return_free_memory()
        return outcome

    tasks = TaskRunner(
        job, credential.site, directory, lambda call: main.call(partial(run, call)), asyncio.to_thread, daemon.tell
    )
    curve = Curve(credential.curve, site.server_key)
    with closing(SocketLanes(site.server, curve, site.listen, site.advertise)) as lanes:
        kind = ServerRole if credential.site == SERVER else SiteRole
        connect = partial(SealedPeers, credential, (*job.sites, SERVER), lanes)
        role = kind(connect, tasks, daemon.tell, rules=site.rules, disclosure=disclosure)
        inbox: asyncio.Queue[Down] = asyncio.Queue()  # it holds no more than the server sends: a few per view

        async def next_message() -> Down:
            await lanes.connected.wait()  # a peer's first message would be lost until then
            return await inbox.get()

        def on_readable() -> None:
            try:
                message = daemon.read(Down)
            except EOFError:
                loop.remove_reader(daemon.socket)
                working.cancel()
            else:
                lanes.redial() if isinstance(message, Redial) else inbox.put_nowait(message)

        loop, working = asyncio.get_running_loop(), asyncio.create_task(role.run(next_message))
        loop.add_reader(daemon.socket, on_readable)
        with suppress(asyncio.CancelledError):
            await working


def _run_loop(daemon: DaemonPipe, main: MainThread) -> None:
    try:
        with suppress(EOFError):
            asyncio.run(work(daemon, main))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    main.stop()


def main(descriptor: int) -> None:
    faulthandler.enable()  # a crash in native code leaves its Python stack in the log
    thread = MainThread()
    threading.Thread(target=_run_loop, args=(DaemonPipe(descriptor), thread), name="ccwf", daemon=True).start()
    thread.serve()


if __name__ == "__main__":
    main(int(sys.argv.pop()))
