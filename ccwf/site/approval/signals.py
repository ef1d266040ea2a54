"""How the owner's console and a running daemon learn of each other, with no polling and no port.

The console wakes the daemon through a named pipe, whose path, unlike a socket's, may have any length. It carries no
message: the daemon reads the decisions from their files. The daemon shows that a job is running by a lock, which the
kernel takes away if the daemon dies.
"""

import asyncio
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import ConfigError
from ..job_records import RUNNING

PIPE = ".owner-pipe"


@contextmanager
def woken_by_console(state: Path, on_wake: Callable[[], None]) -> Iterator[None]:
    """Have the event loop call `on_wake` whenever a console has called `wake_daemon`."""
    path = state / PIPE
    try:
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # as its own writer, it never reads an end of file
    except OSError as error:
        raise ConfigError(
            f"cannot make the named pipe {path}, by which 'ccwf owner' reaches the daemon: {error.strerror}. "
            "Set `state` in settings.yaml to a folder on a local disk."
        ) from None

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


def wake_daemon(state: Path) -> bool:
    """Have the daemon look at its settings and the owner's decisions again. Returns whether one is running."""
    try:
        descriptor = os.open(state / PIPE, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:  # there is no pipe, or nobody reads it
        return False
    try:
        with suppress(BlockingIOError, BrokenPipeError):  # it has many calls waiting already, or has just stopped
            os.write(descriptor, b".")
    finally:
        os.close(descriptor)
    return True


@contextmanager
def marked_running(job_directory: Path) -> Iterator[None]:
    """Show consoles that the job runs, for as long as the block lasts."""
    with (job_directory / RUNNING).open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # a console holds it only for an instant
        yield


def is_running(job_directory: Path) -> bool:
    try:
        with (job_directory / RUNNING).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # it has never run
        pass
    return False


def wait_until_stopped(job_directory: Path) -> None:
    with suppress(OSError), (job_directory / RUNNING).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
