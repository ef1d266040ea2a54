"""Waking another process of this machine, with no polling and no port.

That is done through a named pipe, whose path, unlike a socket's, may have any length. It carries no message.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def woken_through(path: Path, on_wake: Callable[[], None]) -> Iterator[None]:
    """Have the event loop call `on_wake` whenever `wake` is called. Raises OSError if the pipe cannot be made."""
    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # as its own writer, it never reads an end of file

    def on_readable() -> None:
        with suppress(BlockingIOError):
            os.read(descriptor, 2**16)
        on_wake()

    loop = asyncio.get_running_loop()
    loop.add_reader(descriptor, on_readable)
    try:
        yield
    finally:
        loop.remove_reader(descriptor)
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def wake(path: Path) -> bool:
    """Wake the process that reads the pipe. Returns whether there is one."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:  # there is no pipe, or nobody reads it
        return False
    try:
        with suppress(BlockingIOError, BrokenPipeError):  # it has many calls waiting already, or has just stopped
            os.write(descriptor, b".")
    finally:
        os.close(descriptor)
    return True
