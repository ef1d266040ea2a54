"""The server's side of a job on the backends `pool` and `ray`. The job itself runs in a `colony` process."""

import asyncio
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...errors import Error
from ...job.restore import restore_bundle
from ...logs.job_log import JobLog, open_log
from ...process.child import Child, spawn
from ...process.launch import Launcher, read_output
from ...process.pipe import frame, read_message
from ...protocol.events import Event, Failure, JobFinished, SiteActive, Status
from ...protocol.messages import LogLine
from ...protocol.order import Order
from ...supervision.commit_ledger import CommitLedger
from ...supervision.driver import Journal
from ...trust.credentials import SERVER
from ..backend import Backend

SPILL = "spill"  # within the job's directory: the colony's files, which go when it has ended in any way
ABORT_PATIENCE = 1.0  # then a workflow's own code is taken to be holding the colony's loop


class PoolSetup(Struct, frozen=True):
    order: Order
    bundle: bytes
    ledger: CommitLedger
    backend: Backend
    directory: str
    sites_directory: str
    data: dict[str, str]


class AbortPool(Struct, frozen=True, tag=True):
    reason: str


class LedgerStored(Struct, frozen=True, tag=True):
    """The ledger is stored."""


class JournalEntry(Struct, frozen=True, tag=True):
    events: list[Event]
    ledger: CommitLedger | None = None


@dataclass
class PooledRun:
    """What the server's `Jobs` runs in place of a `Hub`."""

    backend: Backend
    sites_directory: Callable[[str], Path]
    data: Callable[[Order], Mapping[str, Path]]
    order: Order
    ledger: CommitLedger
    journal: Journal

    def __post_init__(self) -> None:
        self.activity: dict[str, SiteActive] = {}
        self.heard: dict[str, float] = {}
        self._aborted: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def abort(self, reason: str) -> None:
        if not self._aborted.done():
            self._aborted.set_result(reason)

    async def run(self, launcher: Launcher) -> None:
        ledger, directory = self.ledger, launcher.directory
        try:
            data = {site: str(path) for site, path in (await asyncio.to_thread(self.data, self.order)).items()}
            bundle = await launcher.bundle()
            sites = self.sites_directory(self.order.job)
            founding = PoolSetup(self.order, bundle, ledger, self.backend, str(directory), str(sites), data)
            await launcher.unpack()
            await asyncio.to_thread(_restore_sites_copies, bundle, sites)
            async with spawn(
                "ccwf.simulation.pool.engine_process", directory / "code", self.backend.environment()
            ) as child:
                child.writer.write(frame(founding))
                with open_log(directory, SERVER, self.order.job) as log:
                    await self._attend(child, log)
            reason = child.how_it_ended()
        except (Error, OSError) as error:
            reason = f"cannot run the job: {error}"
        await asyncio.to_thread(shutil.rmtree, directory / SPILL, ignore_errors=True)
        failure = (
            Failure(Status.ABORTED, self._aborted.result())
            if self._aborted.done()
            else Failure(Status.ABNORMAL if ledger.view else Status.FAILED_TO_RUN, reason)
        )
        ledger.outcome = ledger.outcome or JobFinished(failure, ledger.models())
        self.journal([ledger.outcome], ledger)  # only now, when its processes are gone

    async def _attend(self, child: Child, log: JobLog) -> None:
        reading, output = asyncio.create_task(self._read(child, log)), asyncio.create_task(read_output(child, log))
        try:
            ends: list[asyncio.Future[Any]] = [reading, self._aborted]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                child.writer.write(frame(AbortPool(self._aborted.result())))
                await asyncio.wait([reading], timeout=ABORT_PATIENCE)
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            child.patience = 0.3 if self._aborted.done() else 20  # to stop its workers, or a Ray that it started
            await child.stop()
            await asyncio.wait([output], timeout=0.5)
            output.cancel()

    async def _read(self, child: Child, log: JobLog) -> None:
        with suppress(EOFError):
            while True:
                message: JournalEntry | LogLine = await read_message(child.reader, JournalEntry | LogLine)
                if isinstance(message, LogLine):
                    log.write(message.level, message.event, message.fields)
                    continue
                for field in CommitLedger.__struct_fields__ if message.ledger else ():
                    setattr(self.ledger, field, getattr(message.ledger, field))
                for event in message.events:
                    if isinstance(event, SiteActive):
                        self.activity[event.site], self.heard[event.site] = event, asyncio.get_running_loop().time()
                self.journal(
                    [e for e in message.events if not isinstance(e, JobFinished)], message.ledger and self.ledger
                )
                if message.ledger is not None:
                    child.writer.write(frame(LedgerStored()))
                if any(isinstance(event, JobFinished) for event in message.events):
                    return


def _restore_sites_copies(bundle: bytes, sites: Path) -> None:
    """An earlier attempt left a copy of the job's folder at each site that changed it."""
    for folder in sites.glob("*/code"):
        restore_bundle(bundle, folder)
