"""Stopping a running simulation's training from another process or thread, as `stop_job` does for a server's job."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ..console.text import printable
from ..errors import JobNotFound, JobStateError
from ..logs import log
from ..trust.credentials import SERVER
from ..wake_pipe import wake, woken_through

_PIPE = Path(SERVER, ".stop-pipe")
_REFUSAL = Path(SERVER, ".stop-refusal")  # in place of the pipe, while a job runs that cannot be stopped
_calling_back: ContextVar[Path | None] = ContextVar("calling_back", default=None)


def stop_simulation(workspace: str | os.PathLike[str]) -> None:
    """End the training of the simulation that runs in `workspace` at its next commit. This does not wait for that."""
    directory = Path(workspace).expanduser()
    if not wake(directory / _PIPE):
        with suppress(OSError):
            reason = printable((directory / _REFUSAL).read_text("utf-8", "replace"))
            raise JobStateError(f"the simulation in {directory} cannot be stopped: {reason}.")
        if directory.resolve() != _calling_back.get():
            raise JobNotFound(f"no simulation is running in {directory}. Name its workspace, such as runs/<job name>.")


@contextmanager
def calling_back(workspace: Path) -> Iterator[None]:
    """Let this thread stop a simulation that has ended. Its `on_event` may be behind the job, and cannot know."""
    token = _calling_back.set(workspace)
    try:
        yield
    finally:
        _calling_back.reset(token)


@contextmanager
def taking_stops(workspace: Path, on_stop: Callable[[], None], refusal: str) -> Iterator[None]:
    """Have the event loop call `on_stop` for each `stop_simulation`, unless that is to raise with the `refusal`."""
    with ExitStack() as stack:
        try:
            if refusal:
                stack.callback((workspace / _REFUSAL).unlink, missing_ok=True)
                (workspace / _REFUSAL).write_text(refusal, "utf-8")
            else:
                stack.enter_context(woken_through(workspace / _PIPE, on_stop))
        except OSError as error:  # some file systems have no named pipes, which is no reason to refuse the run
            log.warning("'ccwf stop' cannot reach this run: cannot make %s: %s.", workspace / _PIPE, error.strerror)
        yield
