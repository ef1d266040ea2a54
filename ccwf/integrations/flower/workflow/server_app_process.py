"""The host's side of the ServerApp's process."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ....errors import ProtocolError, outline
from ....execution.site_process import SiteProcess
from ....process.child import how_it_ended
from ..envelopes import Abandoned, Ended, FromServerApp, NodeReply, Pushed, ServerAppSetup
from ..pipe import ServerAppPipe
from .app_folder import AppFolder

MAX_PRINTED = 16 * 2**20  # bytes, of which the latest are kept
EXIT_PATIENCE = 30.0  # seconds for the threads and exit handlers of an app that has returned
_KILL_PATIENCE = 5.0  # seconds more, once its pipe is closed
_LAST_LINES = 1.0  # seconds to read what the app has printed, if a child of it still holds its output open
_MODULE = "ccwf.integrations.flower.running.server_main"
_WHO = "the ServerApp's process"


class AppExit(NamedTuple):
    """What is left of the ServerApp when its process has exited. Its texts may leave the site."""

    error: str | None
    files: dict[str, bytes]
    warnings: set[str]


class ServerAppProcess:
    """The running ServerApp. It is started as the site's settings say, so a sandbox confines it too.

    `on_message` is called on the event loop with all that the app sends, and last with an `AppExit`. The app prints its
    results, so at a deployed site that text is kept out of the log, which the server may be allowed to fetch.
    """

    def __init__(
        self,
        site: SiteProcess,
        folder: AppFolder,
        setup: ServerAppSetup,
        on_message: Callable[[Pushed | Abandoned | AppExit], None],
    ) -> None:
        self.printed = bytearray()
        self._folder = folder
        self._echoes = not site.disclosure.deployed
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self._unsent: list[NodeReply] = []
        self._last_numbers = dict.fromkeys(range(setup.nodes), 0)
        self._ended: Ended | None = None
        self._warnings: set[str] = set()
        self._command = site.python_command()
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        with theirs, open(writing, "wb") as output:  # noqa: PTH123 (it is a descriptor)
            self._process = self._command.start(["-m", _MODULE], theirs, output)
        self._pipe = ServerAppPipe(ours)
        self._writer = ThreadPoolExecutor(1, "ccwf-server-app")
        self._reading_output = _start_thread(lambda: self._read_output(reading))
        _start_thread(self._wait_for_exit)
        _start_thread(lambda: self._attend(site.job.folder, setup))

    def deliver(self, reply: NodeReply) -> None:
        """Pass on a reply without waiting. Those that come in one turn of the event loop go together."""
        if not self._unsent:
            self._loop.call_soon(self._send_replies)
        self._unsent.append(reply)

    def _send_replies(self) -> None:
        self._writer.submit(self._pipe.send, self._unsent)
        self._unsent = []

    def _read_output(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as output:
            while data := output.read(2**16):
                self.printed += data
                del self.printed[:-MAX_PRINTED]
                if self._echoes:
                    with suppress(OSError):
                        os.write(sys.stdout.fileno(), data)

    def _wait_for_exit(self) -> None:
        self._process.wait()
        self._pipe.stop_reading()

    def _attend(self, code: Path, setup: ServerAppSetup) -> None:
        """Run the app. Its files are read once its process has gone, so they are whole, and outlive a crash."""
        stage = "the ServerApp could not be started"
        try:
            self._folder.fill(code)
            self._pipe.send(setup)
            stage = f"{_WHO} sent what cannot be read"
            self._read_messages()
            error = self._how_it_ended()
            stage = "the ServerApp's files cannot be handed over"
            files = self._folder.written(self._warnings.add)
        except Exception as fault:
            self._process.kill()
            self._pipe.stop_reading()
            error = f"{stage} ({fault.strerror if isinstance(fault, OSError) and fault.strerror else outline(fault)})"
            files = {}
        self._reading_output.join(_LAST_LINES)
        self._pass_on(AppExit(error, files, self._warnings))

    def _read_messages(self) -> None:
        """Read until the process exits, or has overstayed."""
        deadline = threading.Timer(EXIT_PATIENCE, self._interrupt)
        deadline.daemon = True
        with suppress(EOFError):
            while True:
                message = self._pipe.read(FromServerApp)
                if not isinstance(message, Ended):
                    self._check(message)
                    self._pass_on(message)
                elif self._ended is None:
                    self._ended = message
                    deadline.start()
                del message
        deadline.cancel()

    def _check(self, message: Pushed | Abandoned) -> None:
        """The process runs the job's code, and so may send anything."""
        for instruction in message.instructions if isinstance(message, Pushed) else ():
            node, number = instruction.address
            if self._last_numbers.get(node) != number - 1:
                raise ProtocolError("a message is for none of the nodes, or is out of turn")
            self._last_numbers[node] = number

    def _interrupt(self) -> None:
        self._warnings.add(
            f"a thread or an exit handler of the ServerApp was ended {EXIT_PATIENCE:g} s after the app, "
            "so a file may be incomplete"
        )
        self._pipe.stop_reading()

    def _how_it_ended(self) -> str | None:
        """Wait for the process, whose pipe is closed. Returns why the app has failed, if it has."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_PATIENCE)
        self._process.kill()
        code = self._command.exit_code(self._process.wait())
        if self._ended is None:
            return how_it_ended(_WHO, code)
        if code and not self._warnings:
            self._warnings.add(f"{how_it_ended(_WHO, code)} after the app's end, so a file may be incomplete")
        return self._ended.error

    def _pass_on(self, message: Pushed | Abandoned | AppExit) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._on_message, message)


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="ccwf-server-app", daemon=True)
    thread.start()
    return thread
