"""How the owner's console and a running daemon learn of each other, with no polling and no port.

The console wakes the daemon through a named pipe, and the daemon then reads the decisions from their files. The daemon
shows that a job is running by a lock, which the kernel takes away if the daemon dies.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...errors import ConfigError
from ...wake_pipe import wake, woken_through
from ..job_records import RUNNING

PIPE = ".owner-pipe"


@contextmanager
def woken_by_console(state: Path, on_wake: Callable[[], None]) -> Iterator[None]:
    """Have the event loop call `on_wake` whenever a console has called `wake_daemon`."""
    with ExitStack() as stack:
        try:
            stack.enter_context(woken_through(state / PIPE, on_wake))
        except OSError as error:
            raise ConfigError(
                f"cannot make the named pipe {state / PIPE}, by which 'ccwf owner' reaches the daemon: "
                f"{error.strerror}. Set `state` in settings.yaml to a folder on a local disk."
            ) from None
        yield


def wake_daemon(state: Path) -> bool:
    """Have the daemon look at its settings and the owner's decisions again. Returns whether one is running."""
    return wake(state / PIPE)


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
