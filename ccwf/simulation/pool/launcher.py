"""The server's side of a job on the backends `pool` and `ray`. The job itself runs in a `colony` process."""

import asyncio
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...errors import Error
from ...job.restore import restore_bundle
from ...logs.job_log import JobLog, open_log
from ...process.attend import attend, output_to
from ...process.child import Child, spawn
from ...process.launch import Launcher
from ...process.pipe import ChildPipe, open_pipe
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
            async with (
                spawn("ccwf.simulation.pool.engine_process", directory / "code", self.backend.environment()) as child,
                open_pipe(child) as pipe,
            ):
                pipe.send(founding)
                with open_log(directory, SERVER, self.order.job) as job_log:
                    await self._attend(child, pipe, job_log)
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

    async def _attend(self, child: Child, pipe: ChildPipe, job_log: JobLog) -> None:
        child.patience = 20  # to stop its workers, or a Ray that it started
        listen = pipe.listen(JournalEntry | LogLine, partial(self._on_message, pipe, job_log))
        attending = asyncio.create_task(attend(child, listen, output_to(job_log)))
        try:
            ends: list[asyncio.Future[Any]] = [attending, self._aborted]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not attending.done():
                child.patience = 0.3
                pipe.send(AbortPool(self._aborted.result()))
                await asyncio.wait([attending], timeout=ABORT_PATIENCE)
        finally:
            attending.cancel()
            await asyncio.wait([attending])
        if not attending.cancelled():
            attending.result()

    def _on_message(self, pipe: ChildPipe, job_log: JobLog, message: JournalEntry | LogLine) -> bool:
        """Returns whether the job has finished."""
        if isinstance(message, LogLine):
            job_log.write(message.level, message.event, message.fields)
            return False
        for field in CommitLedger.__struct_fields__ if message.ledger else ():
            setattr(self.ledger, field, getattr(message.ledger, field))
        for event in message.events:
            if isinstance(event, SiteActive):
                self.activity[event.site] = event
                self.heard[event.site] = asyncio.get_running_loop().time()
        self.journal([e for e in message.events if not isinstance(e, JobFinished)], message.ledger and self.ledger)
        if message.ledger is not None:
            pipe.send(LedgerStored())
        return any(isinstance(event, JobFinished) for event in message.events)


def _restore_sites_copies(bundle: bytes, sites: Path) -> None:
    """An earlier attempt left a copy of the job's folder at each site that changed it."""
    for folder in sites.glob("*/code"):
        restore_bundle(bundle, folder)
