"""A child process that cannot outlive its daemon, and whose descendants cannot outlive it."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import psutil

from .environment import python_command, with_environment
from .fork_server import ForkServer

# The watchdog is a shell in the child's process group. Its input closes when the daemon dies, and it then kills the
# group. A thread in the child could not while the job's code holds the GIL, and PR_SET_PDEATHSIG spares grandchildren.
# SIGTERM comes first, since a launcher such as torchrun passes it on to workers that have left the group.
_WATCHDOG = "trap '' TERM INT HUP; read _; kill -TERM 0; sleep 1; kill -KILL 0"
EXIT_PATIENCE = 1.0  # seconds for a child that is idle to run its exit handlers
TERM_PATIENCE = 0.3


class _Forked:
    """A process that the fork server has started, and whose exit code that server passes on through `status`."""

    def __init__(self, pid: int, status: socket.socket) -> None:
        self.pid = pid
        self._exit = asyncio.ensure_future(_number(status))

    @property
    def returncode(self) -> int | None:
        return self._exit.result() if self._exit.done() else None

    async def wait(self) -> int:
        return await asyncio.shield(self._exit)


async def _number(status: socket.socket) -> int:
    with suppress(ConnectionError):
        if data := await asyncio.get_running_loop().sock_recv(status, 4):
            return int.from_bytes(data, signed=True)
    return -signal.SIGKILL  # the fork server is gone, and the watchdog sees to the child


@dataclass
class Child:
    """A running child process, with the parent's ends of its socket and of its output."""

    process: asyncio.subprocess.Process | _Forked
    socket: socket.socket
    output: asyncio.StreamReader
    """Its stdout and stderr."""
    patience: float = EXIT_PATIENCE
    """Seconds that `stop` waits for it to exit by itself."""
    stopping: bool = False
    overstayed: bool = False
    """Whether it was still running when that time was up."""

    async def stop(self) -> None:
        """Ask it to exit, by closing the socket for writing. Whatever is left then gets SIGTERM, and then SIGKILL."""
        self.stopping = True
        strays = _strays(self.process.pid)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        await self._wait(self.patience)
        self.overstayed = self.process.returncode is None
        _signal(self.process.pid, strays, signal.SIGTERM)
        await self._wait(TERM_PATIENCE)
        _signal(self.process.pid, strays, signal.SIGKILL)
        await self.process.wait()

    def how_it_ended(self, who: str = "the job process") -> str:
        return how_it_ended(who, self.process.returncode or 0)

    async def _wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.process.wait()


def how_it_ended(who: str, code: int) -> str:
    """A sentence about an exit code, which is negative for a signal."""
    if code >= 0:
        return f"{who} exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"{who} was killed by {name}" + " (out of memory?)" * (name == "SIGKILL")


@asynccontextmanager
async def spawn(
    module: str,
    cwd: Path,
    environment: Mapping[str, str],
    fork_server: ForkServer | None = None,
    flags: Sequence[str] = (),
) -> AsyncIterator[Child]:
    """Run `python -m module FLAGS DESCRIPTOR`. The child has a process group of its own, so it hears no Ctrl-C."""
    loop = asyncio.get_running_loop()
    async with AsyncExitStack() as stack:
        ours, theirs = map(stack.enter_context, socket.socketpair())
        output, their_output = _pipe(stack)
        their_lifeline, lifeline = _pipe(stack)
        process: asyncio.subprocess.Process | _Forked | None = None
        if fork_server is not None:
            with suppress(OSError):  # should it have died, a process is started in the usual way
                status = stack.enter_context(fork_server.fork(cwd, environment, theirs.fileno(), their_output.fileno()))
                status.setblocking(False)
                if (pid := await _number(status)) > 0:
                    process = _Forked(pid, status)
        process = process or await asyncio.create_subprocess_exec(
            *python_command(module),
            *flags,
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
        lines = asyncio.StreamReader()
        transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), output)
        stack.callback(transport.close)
        yield Child(process, ours, lines)


async def _kill_and_reap(process: asyncio.subprocess.Process | _Forked) -> None:
    """End a child whose start was cancelled half-way, when it has no watchdog yet."""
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
    # Each member is asked, and not only the topmost: a leader that is dying may lose its children at any moment.
    found: set[psutil.Process] = set()
    for pid in members:
        with suppress(psutil.Error):
            found.update(psutil.Process(pid).children(recursive=True))
    return [process for process in found if process.pid not in members]


def _signal(group: int, strays: list[psutil.Process], number: signal.Signals) -> None:
    with suppress(OSError):  # the watchdog is in the group until it is reaped, so the id cannot be another's
        os.killpg(group, number)
    for process in strays:
        with suppress(psutil.Error):
            process.send_signal(number)
