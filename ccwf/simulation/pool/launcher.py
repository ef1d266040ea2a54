"""The server daemon's side of a job on the backends `pool` and `ray`. The job itself runs in `engine_process.py`."""

import asyncio
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ...errors import Error
from ...job.files.restore import restore_bundle
from ...logs.job_log import JobLog, open_log
from ...process.attend import attend, output_to
from ...process.child import Child, spawn
from ...process.launch import Launcher
from ...process.pipe import ChildPipe, open_pipe
from ...protocol.events import Event, Failure, JobFinished, SiteActive, Status
from ...protocol.messages import LogLine
from ...protocol.order import Order
from ...protocol.policy import SiteRules
from ...supervision.commit_ledger import CommitLedger
from ...supervision.driver import Journal
from ...supervision.stopping import note_stop
from ...trust.credentials import SERVER
from ..backend import Backend

SPILL = "spill"  # the engine's temporary files within the job's directory, removed however its process ends
ABORT_PATIENCE = 1.0  # seconds; after them, a workflow's own code is taken to be blocking the engine's event loop


class PoolSetup(Struct, frozen=True):
    """The daemon's first message to the engine's process: all that it needs to run the job."""

    order: Order
    bundle: bytes
    ledger: CommitLedger
    backend: Backend
    directory: str
    """The server's directory for the job."""
    sites_directory: str
    data: dict[str, str]
    """The path of each site's data."""
    max_log_mib: int
    rules: SiteRules | None = None
    """The policy that the job is tried under. With one, the sites also record what they send."""
    node_config: dict[str, bool | int | float | str] = {}


class AbortPool(Struct, frozen=True, tag=True):
    """The daemon tells the engine's process to abort the job."""

    reason: str


class StopPool(Struct, frozen=True, tag=True):
    """The daemon tells the engine's process that this admin wants the training to end at its next commit."""

    by: str


class LedgerStored(Struct, frozen=True, tag=True):
    """The daemon tells the engine's process that the ledger of its last `JournalEntry` is on the disk."""


class JournalEntry(Struct, frozen=True, tag=True):
    """The engine's process gives the daemon events to store and, if it has changed, the ledger with them."""

    events: list[Event]
    ledger: CommitLedger | None = None


@dataclass
class PooledRun:
    """One run of a job on pooled sites, at the server. It is to those what `FederatedRun` is to real sites.

    It starts the engine's process, stores what that sends, and fails the job if the process ends before it.
    """

    backend: Backend
    sites_directory: Callable[[str], Path]
    data: Callable[[Order], Mapping[str, Path]]
    order: Order
    ledger: CommitLedger
    journal: Journal
    rules: SiteRules | None = None
    node_config: dict[str, bool | int | float | str] = field(default_factory=dict)
    activity: dict[str, SiteActive] = field(init=False, default_factory=dict)
    heard: dict[str, float] = field(init=False, default_factory=dict)
    waiter: None = None
    _aborted: asyncio.Future[str] = field(init=False, default_factory=asyncio.Future)  # its result is the reason
    _tell: Callable[[Struct], None] | None = field(init=False, default=None)  # while the engine has the ledger

    def abort(self, reason: str) -> None:
        if not self._aborted.done():
            self._aborted.set_result(reason)

    def delayed_by(self) -> dict[str, str]:
        return {}  # the supervisor is in the engine's process

    def stop(self, by: str) -> None:
        if self._tell is not None:
            self._tell(StopPool(by))
        else:
            self.journal(note_stop(self.ledger, by), self.ledger)

    async def run(self, launcher: Launcher) -> None:
        try:
            reason = await self._run_engine(launcher)
        except (Error, OSError) as error:
            reason = f"cannot run the job: {error}"
        await asyncio.to_thread(shutil.rmtree, launcher.directory / SPILL, ignore_errors=True)
        ledger = self.ledger
        if ledger.outcome is None:
            ledger.outcome = JobFinished(self._failure(reason), ledger.models())
        self.journal([ledger.outcome], ledger)  # the end is told only now, when the job's processes are gone

    async def _run_engine(self, launcher: Launcher) -> str:
        """Run the engine's process, and return how it ended."""
        directory = launcher.directory
        data = await asyncio.to_thread(self.data, self.order)
        sites_directory = self.sites_directory(self.order.job)
        setup = PoolSetup(
            order=self.order,
            bundle=await launcher.bundle(),
            ledger=self.ledger,
            backend=self.backend,
            directory=str(directory),
            sites_directory=str(sites_directory),
            data={site: str(path) for site, path in data.items()},
            max_log_mib=launcher.site.max_log_mib,
            rules=self.rules,
            node_config=self.node_config,
        )
        await launcher.unpack()
        await asyncio.to_thread(_restore_sites_copies, setup.bundle, sites_directory)
        return await self._start_engine(setup)

    async def _start_engine(self, setup: PoolSetup) -> str:
        directory = Path(setup.directory)
        async with (
            spawn("ccwf.simulation.pool.engine_process", directory / "code", self.backend.environment()) as child,
            open_pipe(child) as pipe,
        ):
            pipe.send(setup)
            self._tell = pipe.send
            with open_log(directory, SERVER, self.order.job, setup.max_log_mib) as job_log:
                await self._attend(child, pipe, job_log)
        return child.how_it_ended()

    def _failure(self, reason: str) -> Failure:
        if self._aborted.done():
            return Failure(Status.ABORTED, self._aborted.result())
        return Failure(Status.ABNORMAL if self.ledger.view else Status.FAILED_TO_RUN, reason)

    async def _attend(self, child: Child, pipe: ChildPipe, job_log: JobLog) -> None:
        """Take the engine's messages until the job has finished or the process has ended, or shortly after an abort."""
        child.patience = 20  # seconds for it to stop its workers, or a Ray that it has started
        listen = pipe.listen(JournalEntry | LogLine, partial(self._on_message, pipe.send, job_log))
        attending = asyncio.create_task(attend(child, listen, output_to(job_log)))
        try:
            ends: list[asyncio.Future[Any]] = [attending, self._aborted]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if not attending.done():
                child.patience = 0.3
                pipe.send(AbortPool(self._aborted.result()))
                await asyncio.wait([attending], timeout=ABORT_PATIENCE)
        finally:
            self._tell = None
            attending.cancel()
            await asyncio.wait([attending])
        if not attending.cancelled():
            attending.result()

    def _on_message(self, tell: Callable[[Struct], None], job_log: JobLog, message: JournalEntry | LogLine) -> bool:
        """Store or log one message of the engine. Returns whether the job has finished."""
        if isinstance(message, LogLine):
            job_log.write(message.level, message.event, message.fields)
            return False
        if message.ledger is not None:  # it is copied in place, since the server's stored job holds the same object
            for name in CommitLedger.__struct_fields__:
                setattr(self.ledger, name, getattr(message.ledger, name))
        for event in message.events:
            if isinstance(event, SiteActive):
                self.activity[event.site] = event
                self.heard[event.site] = asyncio.get_running_loop().time()
        events = [event for event in message.events if not isinstance(event, JobFinished)]
        self.journal(events, None if message.ledger is None else self.ledger)
        if message.ledger is not None:
            tell(LedgerStored())
        return any(isinstance(event, JobFinished) for event in message.events)


def _restore_sites_copies(bundle: bytes, sites: Path) -> None:
    """Put the bundle's files back in each copy of the job's folder that an earlier attempt left at a site."""
    for folder in sites.glob("*/code"):
        restore_bundle(bundle, folder)
