"""The pipe between a daemon and its child process: the daemon's end, and a job process's first message."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import psutil
from msgspec import Struct

from ..codec import decode, encode
from ..logs.job_log import MAX_LOG_MIB
from ..protocol.changes import Changes
from ..protocol.order import StartingModel
from ..protocol.pieces import MAX_RECORD
from ..protocol.policy import SiteRules
from ..sandbox.settings import ExecutorSettings
from ..tables.settings import TableSettings
from ..trust.credentials import Credential
from ..wire.framing import frame, receive_frame
from ..workflow.privacy import PrivacyCost
from .child import Child

MAX_MESSAGE = 2 * MAX_RECORD  # the largest are a commit, and its event with the ledger
FROZEN_AFTER = 5.0  # seconds without a pulse and without processor time
FORK_EXECUTOR = "--fork-executor"  # a job process's flag: it must know this before it reads its `Setup`, with the keys


class SiteSetup(Struct, frozen=True, kw_only=True):
    """What a job process is told of the site, or the server, that it runs at: addresses, data and rules."""

    server: str
    server_key: bytes
    rules: SiteRules = SiteRules()
    data: str | None = None
    table: TableSettings | None = None
    node_config: dict[str, bool | int | float | str] = {}
    max_log_mib: int = MAX_LOG_MIB
    listen: str | None = None
    advertise: str | None = None
    dials_peers: bool = True
    """False behind a proxy, where an attempt at a peer's direct lane would only delay the first transfer."""
    approved: bool = False
    """Whether the owner has approved this very job. A site that confines jobs runs their own classes only then."""
    approved_overrides: tuple[str, ...] = ()
    """The keys of the overrides that may replace more than a number, although `rules` lists the job's bundle."""
    record: str | None = None
    """The folder of the site's record of what leaves it, if it keeps one."""
    deployed: bool = False
    """False in a simulation."""


class Setup(Struct, frozen=True, kw_only=True):
    """The first message to a job process. The pipe keeps its secrets out of the environment and off the disk."""

    credential: Credential
    site: SiteSetup
    executor: ExecutorSettings
    directory: str
    name: str
    bundle: str
    overrides: dict[str, str]
    """With the `changes` among them."""
    sites: tuple[str, ...]
    attempt: int = 0
    changes: Changes = {}
    reopenings: int = 0
    secure: bool = False
    """What the order says, by which the daemon has chosen the rules."""
    privacy: tuple[PrivacyCost, ...] = ()
    """Likewise, by which the daemon has charged the site's budget."""
    layout: str = ""
    contributors: tuple[str, ...] = ()
    start_from: StartingModel | None = None


class ChildPipe:
    """A daemon's end of the pipe to its child, whose own end is a `DaemonPipe`."""

    def __init__(self, child: Child, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._child = child
        self._reader = reader
        self._writer = writer

    def send(self, message: Struct) -> None:
        """This never waits. A child that is gone, or is being stopped, gets nothing."""
        if not (self._child.stopping or self._writer.is_closing()):
            self._writer.write(frame(encode(message)))

    async def listen(self, kind: Any, on_message: Callable[[Any], bool | None]) -> None:
        """Give `on_message` each message of type `kind`, until it returns True or the child closes the pipe."""
        while True:
            try:
                data = await receive_frame(self._reader, MAX_MESSAGE)
            except EOFError:
                return
            if on_message(decode(data, kind)):
                return


@asynccontextmanager
async def open_pipe(child: Child) -> AsyncIterator[ChildPipe]:
    reader, writer = await asyncio.open_connection(sock=child.socket)
    try:
        yield ChildPipe(child, reader, writer)
    finally:
        writer.transport.abort()


async def watch_pulse(pid: int, pulse: asyncio.Event, on_change: Callable[[bool], None]) -> None:
    """Call `on_change` with True when the process freezes, and with False when it runs again.

    The caller sets `pulse` whenever the process sends one. It can send none while its code holds the GIL, so a process
    that uses the processor is not frozen either.
    """
    frozen = False
    with suppress(psutil.Error):  # it has exited, which `attend` notices
        process = psutil.Process(pid)
        while True:
            used = process.cpu_times()
            pulse.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(FROZEN_AFTER):
                    await pulse.wait()
            stands_still = not pulse.is_set() and process.cpu_times() == used
            if stands_still != frozen:
                frozen = stands_still
                on_change(frozen)
