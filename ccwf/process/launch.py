"""Running one job process for a daemon: its code on the disk, its pipe and its log."""

import asyncio
import codecs
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Error, ProtocolError, listing, outline
from ..job.restore import SET_ASIDE, restore_bundle
from ..logs import log
from ..logs.job_log import JobLog, open_log
from ..protocol.messages import Configure, Died, Down, Failed, FromJobProcess, View
from ..protocol.order import Order
from ..trust.certificates import Signed
from ..trust.credentials import Credential
from .child import EXIT_PATIENCE, Child, spawn
from .fork_server import ForkServer
from .job_slots import JobSlots
from .message_log import MessageLog
from .pipe import Setup, SiteSetup, frame, read_message

MAX_LINE = 16_384  # characters; longer output is split
LAST_WORDS = 30.0  # seconds for `Executor.close` and exit handlers, after a job that completed
SHUTDOWN_RACE = 0.2  # a machine that shuts down signals the daemon too, and that must not read as the job's death


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """A job that a daemon has accepted, with all that it takes to unpack its code and run its job process."""

    order: Order
    credential: Credential
    """The keys of the job process."""
    bundle: Callable[[], Awaitable[bytes]]
    """Fetches the job's code."""
    directory: Path
    site: SiteSetup
    environment: Mapping[str, str] = field(default_factory=dict)
    fork_server: ForkServer | None = None
    slots: JobSlots | None = None
    """Where the job waits for room at a site. The server has none: it schedules a job before it makes a launcher."""

    @property
    def card(self) -> Signed:
        return self.credential.card

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        """Wait for a slot, then run the job process until it dies or this is cancelled."""
        async with self.slots.hold(self.order) if self.slots else nullcontext():
            return await self._start_and_attend(inbox, tell)

    async def _start_and_attend(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        setup = Setup(
            credential=self.credential,
            site=self.site,
            directory=str(self.directory),
            name=self.order.name,
            bundle=self.order.bundle,
            overrides=self.order.overrides,
            sites=self.order.sites,
            attempt=self.order.attempt,
        )
        try:
            await self.unpack()
            async with spawn("ccwf.process.main", self.directory / "code", self.environment, self.fork_server) as child:
                child.writer.write(frame(setup))
                with open_log(self.directory, self.credential.site, self.order.job) as job_log:
                    await _attend(child, inbox, tell, job_log)
                    job_log.write(logging.ERROR, child.how_it_ended())
        except (Error, OSError) as error:
            log.error("cannot run job %s: %s", self.order.job, error, job=self.order.job)
            return Died(f"cannot run the job: {error if self.site.rules.share_logs else _without_paths(error)}")
        await asyncio.sleep(SHUTDOWN_RACE)
        return Died(child.how_it_ended(), killed=(child.process.returncode or 0) < 0)

    async def unpack(self) -> None:
        await _to_the_end(asyncio.to_thread(self._unpack, await self.bundle()))

    def _unpack(self, bundle: bytes) -> None:
        if moved := restore_bundle(bundle, self.directory / "code"):
            log.warning(
                "job %s: these are not its signed code, and were moved to %s: %s",
                *(self.order.job, self.directory / SET_ASIDE, listing(moved)),
                job=self.order.job,
            )
        (self.directory / "work").mkdir(exist_ok=True)


def _without_paths(error: Error | OSError) -> str:
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else outline(error)


async def _to_the_end(work: Awaitable[None]) -> None:
    """Finish `work` even when cancelled, and only then pass the cancellation on."""
    task, cancelled = asyncio.ensure_future(work), False
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            cancelled = True
    task.result()
    if cancelled:
        raise asyncio.CancelledError


async def _attend(
    child: Child, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None], job_log: JobLog
) -> None:
    job_log.write(logging.INFO, "job process started", pid=child.process.pid)
    message_log = MessageLog(job_log)
    feeder = asyncio.create_task(_feed(child, inbox, message_log))
    readers = [
        asyncio.create_task(_read_messages(child, tell, message_log)),
        asyncio.create_task(read_output(child, job_log)),
    ]

    async def stop() -> None:
        feeder.cancel()
        was_running = child.process.returncode is None
        await child.stop()
        if was_running and (child.process.returncode or 0) < 0:
            job_log.write(logging.WARNING, f"the job's code had not ended after {child.patience:g} s, and was stopped")
        await asyncio.wait(readers, timeout=0.5)  # a descendant that got away may hold the pipes open
        for reader in readers:
            reader.cancel()
        await asyncio.wait([feeder, *readers])
        job_log.write(logging.INFO, "job process stopped")

    try:
        await child.process.wait()
    finally:
        await _to_the_end(stop())


async def _feed(child: Child, inbox: asyncio.Queue[Down], message_log: MessageLog) -> None:
    while not child.writer.is_closing():
        message = await inbox.get()
        message_log.sent(message)
        if isinstance(message, View | Configure):
            child.patience = LAST_WORDS if isinstance(message, View) and message.closing else EXIT_PATIENCE
        child.writer.write(frame(message))


async def _read_messages(child: Child, tell: Callable[[FromJobProcess], None], message_log: MessageLog) -> None:
    with suppress(EOFError):
        while True:
            try:
                message: FromJobProcess = await read_message(child.reader, FromJobProcess)
            except ProtocolError as error:
                tell(Failed(f"the job process sent its daemon {error}"))
                return
            message_log.received(message)
            tell(message)


async def read_output(child: Child, job_log: JobLog) -> None:
    decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
    while True:
        data = await child.output.read(MAX_LINE)
        *lines, rest = (rest + decoder.decode(data, final=not data)).replace("\r", "\n").split("\n")
        if len(rest) >= MAX_LINE or not data:
            lines, rest = [*lines, rest], ""
        for line in filter(None, lines):
            job_log.write(logging.INFO, line, source="output")
        if not data:
            return
        await asyncio.sleep(0)  # a job that prints without end must not starve the loop
