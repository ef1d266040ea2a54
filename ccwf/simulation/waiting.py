"""Waiting for another thread without missing a signal.

The system gives a signal to any thread, but Python runs its handler in the main one. A main thread that waits on a lock
is not woken for that, so it waits on a socket, to which Python writes for each signal.
"""

import os
import signal
import socket
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

_DONE = b"\0"  # Python writes each signal's number as a byte, and no signal has the number 0
_MOST_SIGNALS = 4096  # in one read


def wait_for(future: Future[None], seconds: float | None = None) -> bool:
    """Whether the future is done in time. What a signal's handler raises, such as KeyboardInterrupt, ends the wait."""
    if future.done() or threading.current_thread() is not threading.main_thread():
        return not wait([future], seconds).not_done
    began = time.monotonic()
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    with reader, writer:
        own_end = writer.dup()  # the future may outlast this call, which closes `writer`
        future.add_done_callback(lambda _: _wake(own_end))
        earlier = signal.set_wakeup_fd(writer.fileno())
        numbers = b""
        try:
            with suppress(TimeoutError, BlockingIOError):
                while not future.done():
                    reader.settimeout(None if seconds is None else max(began + seconds - time.monotonic(), 0))
                    numbers += reader.recv(_MOST_SIGNALS)
        finally:
            signal.set_wakeup_fd(earlier)
            if earlier >= 0:  # the caller's event loop had a socket there, and needs these signals for its handlers
                reader.setblocking(False)
                with suppress(BlockingIOError):
                    numbers += reader.recv(_MOST_SIGNALS)
                with suppress(OSError):
                    os.write(earlier, numbers.replace(_DONE, b""))
    return future.done()


def _wake(writer: socket.socket) -> None:
    with writer, suppress(OSError):  # the wait may be over, and the other end closed
        writer.send(_DONE)
