"""The entry point of the ServerApp's process, which the host starts as it does its executor's process.

The app has a process to itself since it blocks, cannot be cancelled, and draws from the global random generators.
The process ends as any Python program does, so the app's threads and exit handlers finish and its files are flushed.
"""

import atexit
import faulthandler
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
from flwr.app import Context, RecordDict
from flwr.serverapp import ServerApp

from ....errors import describe, outline
from ..envelopes import Ended, NodeReply, ServerAppSetup
from ..pipe import ServerAppPipe
from .grid import HostGrid
from .identity import SERVER_NODE, act_as, run_id
from .seeding import import_app
from .too_few_nodes import NodeWatch

_INTERRUPT_PATIENCE = 2.0  # seconds for the app to exit once the host has closed the pipe


class ServerAppRunner:
    """One run of a ServerApp, from its import to its end."""

    def __init__(self, pipe: ServerAppPipe, setup: ServerAppSetup) -> None:
        self._pipe = pipe
        self._setup = setup
        self._watch = NodeWatch(setup.nodes, self._give_up)
        self._grid = HostGrid(run_id(setup.job), setup.nodes, pipe.send, self._watch)

    def run(self) -> None:
        pid = os.getpid()
        threading.Thread(target=self._read_replies, name="ccwf-replies", daemon=True).start()
        error = self._run_app()
        if os.getpid() != pid:  # a fork of the app has returned here
            os._exit(0)
        self._pipe.send(Ended(error))

    def _run_app(self) -> str | None:
        """Returns why the app has failed, if it has."""
        setup = self._setup
        os.chdir(setup.folder)
        folder = Path.cwd()
        act_as(SERVER_NODE, setup.job)
        self._watch.guard_legacy_waits()
        try:
            app = import_app(setup.reference, ServerApp, setup.seed)
            app(self._grid, Context(run_id(setup.job), SERVER_NODE, {}, RecordDict(), setup.run_config))
        except BaseException as error:  # sys.exit too
            if not (isinstance(error, SystemExit) and not error.code):
                traceback.print_exc()
                if setup.quotes_errors:
                    return f"the ServerApp failed: {describe(error, folder)}".encode(errors="replace").decode()
                return f"the ServerApp failed: {outline(error, folder)}. The job's output has the traceback"
        return None

    def _read_replies(self) -> None:
        try:
            while True:
                self._grid.deliver(self._pipe.read(list[NodeReply]))
        except EOFError:  # the job is over, or the host waits no longer for the app's threads
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            time.sleep(_INTERRUPT_PATIENCE)
        except Exception:
            traceback.print_exc()
        finally:
            _exit(1)

    def _give_up(self, error: str) -> NoReturn:
        """End the app at once, from any of its threads."""
        self._pipe.send(Ended(error))
        _exit(0)


def _end_strays() -> None:
    """Kill the descendants that have left the job's process group. Once they are orphans, nothing could find them."""
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) != os.getpgrp():
                process.kill()


def _exit(code: int) -> NoReturn:
    try:
        _end_strays()
    finally:
        os._exit(code)


def main(descriptor: int) -> None:
    faulthandler.enable()  # a crash in native code leaves its Python stack in what the app has printed
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a daemon's shell may have turned off
    atexit.register(_end_strays)  # it runs after the app's own handlers
    pipe = ServerAppPipe(socket.socket(fileno=descriptor))
    ServerAppRunner(pipe, pipe.read(ServerAppSetup)).run()


if __name__ == "__main__":
    main(int(sys.argv.pop()))
