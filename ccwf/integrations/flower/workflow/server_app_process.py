"""The host's side of the ServerApp's process."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ....errors import outline
from ....execution.site_process import SiteProcess
from ....process.child import how_it_ended
from ..envelopes import Ended, FromServerApp, NodeReply, ServerAppSetup
from ..pipe import ServerAppPipe

MAX_PRINTED = 16 * 2**20  # bytes, of which the latest are kept
_MODULE = "ccwf.integrations.flower.running.server_main"
_LAST_LINES = 1.0  # seconds to read what the app has printed, if a child of it still holds its output open


class ServerAppProcess:
    """The running ServerApp. It is started as the site's settings say, so a sandbox confines it too.

    `on_message` is called on the event loop with all that the app sends, and last with an `Ended`. The app prints its
    results, so at a deployed site that text is kept out of the log, which the server may be allowed to fetch.
    """

    def __init__(self, site: SiteProcess, setup: ServerAppSetup, on_message: Callable[[FromServerApp], None]) -> None:
        self.printed = bytearray()
        self._echoes = not site.disclosure.deployed
        self._loop = asyncio.get_running_loop()
        self._on_message = on_message
        self._unsent: list[NodeReply] = []
        self._command = site.python_command()
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        with theirs, open(writing, "wb") as output:  # noqa: PTH123 (it is a descriptor)
            self._process = self._command.start(["-m", _MODULE], theirs, output)
        self._pipe = ServerAppPipe(ours)
        self._writer = ThreadPoolExecutor(1, "ccwf-server-app")
        self._writer.submit(self._pipe.send, setup)
        self._reading_output = _start_thread(lambda: self._read_output(reading))
        _start_thread(self._wait_for_exit)
        _start_thread(self._read_messages)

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
                    os.write(sys.stdout.fileno(), data)

    def _wait_for_exit(self) -> None:
        self._process.wait()
        self._pipe.stop_reading()

    def _read_messages(self) -> None:
        ended = None
        try:
            while not isinstance(message := self._pipe.read(FromServerApp), Ended):
                self._pass_on(message)
                del message
            ended = message
        except EOFError:
            pass
        except Exception as error:
            ended = Ended(f"the ServerApp's process sent what cannot be read ({outline(error)})")
            self._process.kill()
        code = self._command.exit_code(self._process.wait())
        self._reading_output.join(_LAST_LINES)
        self._pass_on(ended or Ended(how_it_ended("the ServerApp's process", code)))

    def _pass_on(self, message: FromServerApp) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._on_message, message)


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="ccwf-server-app", daemon=True)
    thread.start()
    return thread
