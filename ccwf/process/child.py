"""A child process that cannot outlive its daemon, and whose descendants cannot outlive it."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import psutil

from .environment import python_command, with_environment
from .fork_server import ForkServer

# A thread in the child could not do this while the job's code holds the GIL, and PR_SET_PDEATHSIG spares
# grandchildren. This shell sits in the child's process group, and its input closes when the daemon dies.
# SIGTERM comes first, since a launcher such as torchrun passes it on to workers that have left the group.
_WATCHDOG = "trap '' TERM INT HUP; read _; kill -TERM 0; sleep 1; kill -KILL 0"
EXIT_PATIENCE = 1.0  # seconds for a child that is idle to run its exit handlers
TERM_PATIENCE = 0.3


class _Forked:
    """A child of the nursery, which passes on its exit code."""

    def __init__(self, pid: int, status: socket.socket) -> None:
        self.pid, self._exit = pid, asyncio.ensure_future(_number(status))

    @property
    def returncode(self) -> int | None:
        return self._exit.result() if self._exit.done() else None

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)


async def _number(status: socket.socket) -> int:
    with suppress(ConnectionError):
        if data := await asyncio.get_running_loop().sock_recv(status, 4):
            return int.from_bytes(data, signed=True)
    return -signal.SIGKILL  # the nursery is gone, and the watchdog sees to the child


@dataclass
class Child:
    process: asyncio.subprocess.Process | _Forked
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    output: asyncio.StreamReader
    """Its stdout and stderr."""
    patience: float = EXIT_PATIENCE

    async def stop(self) -> None:
        """Closing the pipe asks it to exit. Whatever is left then gets SIGTERM, and then SIGKILL."""
        strays = _strays(self.process.pid)
        with suppress(OSError):
            self.writer.write_eof()
        await self._wait(self.patience)
        _signal(self.process.pid, strays, signal.SIGTERM)
        await self._wait(TERM_PATIENCE)
        _signal(self.process.pid, strays, signal.SIGKILL)
        await self.process.wait()

    def how_it_ended(self) -> str:
        code = self.process.returncode or 0
        if code >= 0:
            return f"the job process exited with code {code}"
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        return f"the job process was killed by {name}" + " (out of memory?)" * (name == "SIGKILL")

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.process.wait()


@asynccontextmanager
async def spawn(
    module: str, cwd: Path, environment: Mapping[str, str], nursery: ForkServer | None = None
) -> AsyncIterator[Child]:
    """Run `python -m module DESCRIPTOR`. In a group of its own, it does not hear the terminal's Ctrl-C."""
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        output, their_output = _pipe(stack)
        their_lifeline, lifeline = _pipe(stack)
        process: asyncio.subprocess.Process | _Forked | None = None
        if nursery is not None:
            with suppress(OSError):  # should it have died, a process is started in the usual way
                status = stack.enter_context(nursery.fork(cwd, environment, theirs.fileno(), their_output.fileno()))
                status.setblocking(False)
                if (pid := await _number(status)) > 0:
                    process = _Forked(pid, status)
        process = process or await asyncio.create_subprocess_exec(
            *python_command(module),
            str(theirs.fileno()),
            cwd=cwd,
            env=with_environment(environment),
            stdin=subprocess.DEVNULL,
            stdout=their_output,
            stderr=their_output,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        stack.push_async_callback(_kill_and_reap, process)
        with suppress(PermissionError):  # the child, and so its group, is gone already
            watchdog = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WATCHDOG),
                stdin=their_lifeline,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=process.pid,
            )
            stack.push_async_callback(watchdog.wait)
        stack.callback(lifeline.close)
        for end in (theirs, their_output, their_lifeline):
            end.close()
        reader, writer = await asyncio.open_connection(sock=ours)
        stack.callback(writer.transport.abort)
        lines = asyncio.StreamReader()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), output)
        stack.callback(transport.close)
        yield Child(process, reader, writer, lines)


async def _kill_and_reap(process: asyncio.subprocess.Process | _Forked) -> None:
    """For a start that was cancelled half-way, when no watchdog is there yet."""
    if process.returncode is None:
        _signal(process.pid, [], signal.SIGKILL)
    await process.wait()


def _pipe(stack: AsyncExitStack) -> tuple[FileIO, FileIO]:
    read, write = os.pipe()
    return stack.enter_context(FileIO(read, "r")), stack.enter_context(FileIO(write, "w"))


def _strays(group: int) -> list[psutil.Process]:
    """Descendants that have left the group, as launchers' workers do. The group's leader may be dead already."""
    members = set()
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getpgid(pid) == group:
                members.add(pid)
    found: list[psutil.Process] = []
    for pid in members:
        with suppress(psutil.Error):
            if (member := psutil.Process(pid)).ppid() not in members:
                found += member.children(recursive=True)
    return [process for process in found if process.pid not in members]


def _signal(group: int, strays: list[psutil.Process], number: signal.Signals) -> None:
    with suppress(OSError):  # the watchdog is in the group until it is reaped, so the id cannot be another's
        os.killpg(group, number)
    for process in strays:
        with suppress(psutil.Error):
            process.send_signal(number)
