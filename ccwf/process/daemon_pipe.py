"""A child's end of the pipe to its daemon."""

import asyncio
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from ..codec import decode, encode
from ..logs.routing import route_logs
from ..protocol.messages import Blocked, LogLine, Pulse
from ..wire.framing import fill_from, frame, read_frame

PULSE_INTERVAL = 2.0  # seconds
BLOCKED_AFTER = 10.0  # seconds in which the event loop has not run


class DaemonPipe:
    """The pipe through which a child hears its daemon, and sends it messages and log entries.

    Writes block, and work from any thread. So a message is out even if the process crashes in the next moment.
    """

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)
        self._writing = threading.Lock()
        self._pid = os.getpid()
        self._route = route_logs(lambda level, event, fields: self.tell(LogLine(level, event, fields)))

    def close(self) -> None:
        self._route.close()
        self.socket.close()

    def tell(self, message: Struct) -> None:
        if os.getpid() == self._pid:  # and not a fork that a workflow has made
            with self._writing, suppress(OSError):
                self.socket.sendall(frame(encode(message)))

    def start_pulse(self, pulse: Callable[[], Pulse]) -> None:
        """Keep showing the daemon that this process runs. A thread does it, since a workflow may block the loop."""

        def beat() -> None:
            while True:
                self.tell(pulse())
                time.sleep(PULSE_INTERVAL)

        threading.Thread(target=beat, name="ccwf-pulse", daemon=True).start()

    def watch_loop(self) -> None:
        """Tell the daemon whenever the running loop is blocked, since the process then cannot say what it is doing."""
        loop = asyncio.get_running_loop()

        def watch() -> None:
            with suppress(RuntimeError):  # the loop is closed
                while True:
                    time.sleep(PULSE_INTERVAL)
                    has_run = threading.Event()
                    loop.call_soon_threadsafe(has_run.set)
                    if not has_run.wait(BLOCKED_AFTER) and loop.is_running():
                        self.tell(Blocked(True))
                        has_run.wait()
                        self.tell(Blocked(False))

        threading.Thread(target=watch, name="ccwf-loop-watch", daemon=True).start()

    def has_message(self) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    def read(self, kind: Any) -> Any:
        """Waits for a whole message, which the daemon writes in one go. Raises EOFError if the daemon is gone."""
        return decode(read_frame(partial(fill_from, self.socket)), kind)
