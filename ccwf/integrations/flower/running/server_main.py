"""The entry point of the ServerApp's process, which the host starts as it does its executor's process.

The app has a process to itself since it blocks, cannot be cancelled, and draws from the global random generators.
"""

import faulthandler
import os
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import NoReturn

from flwr.app import Context, RecordDict
from flwr.serverapp import ServerApp

from ....errors import describe, outline
from ..envelopes import Ended, NodeReply, ServerAppSetup
from ..pipe import ServerAppPipe
from .grid import HostGrid
from .identity import SERVER_NODE, act_as, run_id
from .seeding import import_app
from .too_few_nodes import NodeWatch
from .written_files import AppFolder


class ServerAppRunner:
    """One run of a ServerApp, from its import to the handing over of its files."""

    def __init__(self, pipe: ServerAppPipe, setup: ServerAppSetup) -> None:
        self._pipe = pipe
        self._setup = setup
        self._pid = os.getpid()
        self._folder = AppFolder(Path(setup.code), Path(setup.folder).resolve())
        self._watch = NodeWatch(setup.nodes, self._end)
        self._grid = HostGrid(run_id(setup.job), setup.nodes, pipe.send, self._watch)

    def run(self) -> NoReturn:
        setup = self._setup
        threading.Thread(target=self._read_replies, name="ccwf-replies", daemon=True).start()
        os.chdir(self._folder.path)
        act_as(SERVER_NODE, setup.job)
        self._watch.guard_legacy_waits()
        try:
            app = import_app(setup.reference, ServerApp, setup.seed)
            app(self._grid, Context(run_id(setup.job), SERVER_NODE, {}, RecordDict(), setup.run_config))
        except BaseException as error:  # sys.exit too
            if not (isinstance(error, SystemExit) and not error.code):
                traceback.print_exc()
                words = describe if setup.quotes_errors else outline
                self._end(f"the ServerApp failed: {words(error, self._folder.path)}")
        self._end(None)

    def _read_replies(self) -> None:
        try:
            while True:
                self._grid.deliver(self._pipe.read(list[NodeReply]))
        finally:  # the job is over, or its job process is lost
            os._exit(1)

    def _end(self, error: str | None) -> NoReturn:
        """Hand over the files and exit, from any thread."""
        if os.getpid() == self._pid:  # and not a fork of the app that has returned here
            self._pipe.send(Ended(error, self._folder.written()))
        os._exit(0)


def main(descriptor: int) -> None:
    faulthandler.enable()  # a crash in native code leaves its Python stack in what the app has printed
    pipe = ServerAppPipe(socket.socket(fileno=descriptor))
    ServerAppRunner(pipe, pipe.read(ServerAppSetup)).run()


if __name__ == "__main__":
    main(int(sys.argv.pop()))
