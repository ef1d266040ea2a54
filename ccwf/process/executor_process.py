"""A job process's child that runs the job's functions and scripts.

It, or the sandbox around it, stays in the job process's group and writes to the same output. So the daemon logs what it
prints, and stops it and its descendants along with the job process.
"""

import asyncio
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import TaskError
from ..execution.answer_checks import AnswerChecks
from ..execution.calls import Call, Outcome, SentOutputs
from ..execution.connection import CallConnection
from ..execution.model_stream import in_shared_memory, would_be_streamed
from ..execution.reply_files import ReplyFiles
from ..logs import log
from ..protocol.messages import Died, FromCode, LogLine
from ..sandbox.commands import PythonCommand, plain_python
from ..sandbox.settings import ExecutorSettings, JobFolders
from ..sandbox.trial import try_command
from ..tensors.packed import Packed
from .child import how_it_ended

EXIT_AFTER_CLOSING = 10.0  # seconds that the process may live on without its socket, as it does while it dumps core


class StartedExecutor(NamedTuple):
    """An executor's process that has been told nothing yet."""

    pid: int
    socket: socket.socket
    wait: Callable[[], int]
    """Blocks until the process has exited, and returns its exit code, or minus the signal that killed it."""


def python_command(settings: ExecutorSettings, folders: JobFolders) -> PythonCommand:
    """The way to start a job's code that the site's settings ask for. Raises a ConfigError if it does not work."""
    return plain_python() if settings.is_plain else try_command(settings, folders, os.environ).command


def start_executor(command: PythonCommand) -> StartedExecutor:
    """Start a new interpreter, from the main thread."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = command.start(["-m", "ccwf.process.executor_main"], theirs)
    return StartedExecutor(process.pid, ours, lambda: command.exit_code(process.wait()))


class ExecutorProcess:
    """The job process's side of its executor: it passes calls on, and tells the daemon if that process dies.

    All that comes back passes `checks`. `tell` sends a message to the daemon, from any thread. Large results wait in
    `files`.
    """

    def __init__(
        self,
        started: StartedExecutor,
        files: ReplyFiles,
        tell: Callable[[FromCode | LogLine | Died], None],
        checks: AnswerChecks,
    ) -> None:
        self._started = started
        self._tell = tell
        self._checks = checks
        self._loop = asyncio.get_running_loop()
        self._connection = CallConnection(started.socket, Outcome, self._pass_on, files)
        self._exit_code: asyncio.Future[int] = self._loop.create_future()
        self._outputs = SentOutputs()
        self._closing = False
        self._watching = asyncio.create_task(self._watch())
        threading.Thread(target=self._wait_for_exit, name="ccwf-executor", daemon=True).start()

    async def set_up(self, setup: object) -> None:
        await self._connection.send(setup)

    async def run(self, call: Call) -> Outcome:
        """Have the executor's process do the call, and return its checked outcome.

        If that process dies, this never returns: the task has not failed, and the daemon stops the job process.
        """
        sent = call if call.model is None else call._replace(model=await _shared(call.model))
        if call.value is not None and call.value.models:
            models = [await _shared(await model.load()) for model in call.value.models]
            sent = call._replace(value=call.value._replace(models=tuple(models)))
        (sent,) = self._outputs.leave_out([sent])
        try:
            outcome = self._checks.outcome(call, await self._connection.request(sent))
            self._outputs.note([call])
        except EOFError:
            outcome = await self._loop.create_future()
        if outcome.error is not None:
            raise TaskError(call.site, outcome.error, by_disk=outcome.by_disk)
        return outcome

    async def close(self) -> None:
        """Let the process close its executor and run its exit handlers. The daemon limits how long that may take."""
        self._closing = True
        if self._connection.busy and not self._exit_code.done():  # nobody wants its result any more
            log.warning("the job's code was still working, and was stopped")
            self._kill()
        with suppress(OSError):
            self._started.socket.shutdown(socket.SHUT_WR)
        await self._watching
        self._started.socket.close()

    def _pass_on(self, note: FromCode | LogLine) -> None:
        if (checked := self._checks.note(note)) is not None:
            self._tell(checked)

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._started.pid, signal.SIGKILL)

    def _wait_for_exit(self) -> None:
        code = self._started.wait()
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._exit_code.set_result, code)

    async def _watch(self) -> None:
        ended: asyncio.Future[Any] = asyncio.ensure_future(self._connection.ended())
        await asyncio.wait([self._exit_code, ended], return_when=asyncio.FIRST_COMPLETED)
        ended.cancel()
        if self._connection.fault is not None and not self._closing:  # its exit would follow, and say nothing
            self._closing = True
            what = "the executor's process sent what it may not, or what cannot be read"
            self._tell(Died(f"{what} ({self._connection.fault})"))
            self._kill()
        await asyncio.wait([self._exit_code], timeout=EXIT_AFTER_CLOSING)
        if not (self._exit_code.done() or self._closing):
            self._closing = True
            self._tell(Died("the executor's process closed its socket"))
            self._kill()
        code = await self._exit_code
        await self._connection.drain()
        if not self._closing:
            self._tell(Died(how_it_ended("the executor's process", code), killed=code < 0))


async def _shared(model: Packed) -> Packed:
    return await asyncio.to_thread(in_shared_memory, model) if would_be_streamed(model) else model


class ExecutorOnDemand:
    """An `ExecutorProcess` that is started when it is first needed, since most jobs make no call at the server."""

    def __init__(self, start: Callable[[], ExecutorProcess], setup: object) -> None:
        """`setup` is the first thing that the process is told."""
        self._start = start
        self._setup = setup
        self._process: ExecutorProcess | None = None

    async def started(self) -> ExecutorProcess:
        if self._process is None:
            self._process = self._start()
            await self._process.set_up(self._setup)
        return self._process

    async def aclose(self) -> None:
        if self._process is not None:
            await self._process.close()
