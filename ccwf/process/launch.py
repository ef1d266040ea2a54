"""Running one job process for a daemon: its code on the disk, its pipe and its log."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Error, ProtocolError, listing, outline
from ..job.files.restore import SET_ASIDE, restore_bundle
from ..logs import log
from ..logs.job_log import JobLog, open_log
from ..protocol.messages import Configure, Died, Down, Failed, FromJobProcess, Frozen, Pulse, View
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..sandbox.settings import ExecutorSettings
from ..trust.certificates import Signed
from ..trust.credentials import SERVER, Credential
from ..wire.sockets import TRAFFIC, ByteCounts
from .attend import attend, output_to, to_the_end
from .child import EXIT_PATIENCE, Child, spawn
from .environment import with_own_variables
from .fork_server import CAN_FORK, ForkServer
from .job_query import JobQuery, query_job
from .job_slots import JobSlots
from .message_log import MessageLog
from .pipe import FORK_EXECUTOR, ChildPipe, Setup, SiteSetup, open_pipe, watch_pulse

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
    executor_settings: Callable[[], ExecutorSettings] = ExecutorSettings
    """Reads how the site starts a job's code. That may have changed while the job waited."""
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

    async def plans(self) -> tuple[Plan, ...]:
        """Load the job in a process of its own, and run nothing. Raises JobNotLoaded if its order does not fit it."""
        await self.unpack()
        query = JobQuery(self.order, self.credential.site, self.executor_settings(), self.site.approved)
        return await query_job(query, self.directory, self.site.max_log_mib)

    async def _start_and_attend(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        try:
            await self.unpack()
            setup = self._setup()
            fork_server = self.fork_server if setup.executor.is_plain else None  # it forks the executor's process too
            # Most jobs make no call at the server, so its executor's process is started only for the first.
            forks = CAN_FORK and setup.executor.is_plain and self.credential.site != SERVER
            flags = [FORK_EXECUTOR] if forks else []
            # The server's own job process talks only to the relay, where its bytes are counted already.
            traffic = ByteCounts() if self.credential.site == SERVER else TRAFFIC
            async with (
                spawn("ccwf.process.main", self.directory, self.environment, fork_server, flags) as child,
                open_pipe(child) as pipe,
            ):
                pipe.send(setup)
                with open_log(self.directory, self.credential.site, self.order.job, self.site.max_log_mib) as job_log:
                    death = await _attend(child, pipe, inbox, tell, job_log, traffic)
        except (Error, OSError) as error:
            log.error("cannot run job %s: %s", self.order.job, error, job=self.order.job)
            cause = error if self.site.rules.share_logs else _without_paths(error, self.directory)
            return Died(f"cannot run the job: {cause}", unfit=True)
        await asyncio.sleep(SHUTDOWN_RACE)
        return death

    def _setup(self) -> Setup:
        return Setup(
            credential=self.credential,
            site=self.site,
            executor=with_own_variables(self.executor_settings(), self.environment),
            directory=str(self.directory),
            name=self.order.name,
            bundle=self.order.bundle,
            overrides=self.order.overrides_in_force,
            sites=self.order.sites,
            attempt=self.order.attempt,
            changes=self.order.changes,
            reopenings=self.order.reopenings,
            secure=self.order.secure,
            privacy=self.order.privacy,
            layout=self.order.layout,
            contributors=self.order.contributors,
            start_from=self.order.start_from,
        )

    async def unpack(self) -> None:
        await to_the_end(asyncio.to_thread(self._unpack, await self.bundle()))

    def _unpack(self, bundle: bytes) -> None:
        if moved := restore_bundle(bundle, self.directory / "code"):
            log.warning(
                "job %s: these are not its signed code, and were moved to %s: %s",
                *(self.order.job, self.directory / SET_ASIDE, listing(moved)),
                job=self.order.job,
            )
        (self.directory / "work").mkdir(exist_ok=True)


def _without_paths(error: Error | OSError, directory: Path) -> str:
    """The error's cause. Of the site's paths it names only a file within the job's `directory`."""
    if not (isinstance(error, OSError) and error.errno):
        return outline(error)
    path = Path(error.filename) if isinstance(error.filename, str | Path) else None
    file = f" ({path.relative_to(directory)})" if path and path.is_relative_to(directory) else ""
    return os.strerror(error.errno) + file


async def _attend(
    child: Child,
    pipe: ChildPipe,
    inbox: asyncio.Queue[Down],
    tell: Callable[[FromJobProcess], None],
    job_log: JobLog,
    traffic: ByteCounts,
) -> Died:
    """Pass messages both ways, until the job process exits or says that it cannot go on.

    The bytes that it exchanges with others are added to `traffic`.
    """
    message_log = MessageLog(job_log)
    death: Died | None = None
    pulse = asyncio.Event()
    counted = ByteCounts()

    async def feed() -> None:
        while True:
            message = await inbox.get()
            message_log.sent(message)
            if isinstance(message, View | Configure):
                child.patience = LAST_WORDS if isinstance(message, View) and message.closing else EXIT_PATIENCE
            pipe.send(message)

    def on_message(message: FromJobProcess) -> bool:
        nonlocal death
        if isinstance(message, Died):
            death = message
            return True
        if isinstance(message, Pulse):
            pulse.set()
            count_bytes(message)
        else:
            message_log.received(message)
            tell(message)
        return False

    def count_bytes(totals: Pulse) -> None:
        traffic.sent += max(totals.sent - counted.sent, 0)
        traffic.received += max(totals.received - counted.received, 0)
        counted.sent, counted.received = totals.sent, totals.received

    def on_frozen(frozen: bool) -> None:
        job_log.write(logging.WARNING, "the job process is frozen" if frozen else "the job process runs again")
        tell(Frozen(frozen))

    job_log.write(logging.INFO, "job process started", pid=child.process.pid)
    feeding = asyncio.create_task(feed())
    watching = asyncio.create_task(watch_pulse(child.process.pid, pulse, on_frozen))
    try:
        await attend(child, pipe.listen(FromJobProcess, on_message), output_to(job_log))
    except ProtocolError as error:
        tell(Failed(f"the job process sent its daemon {error}"))
    finally:
        feeding.cancel()
        watching.cancel()
        if child.overstayed:
            job_log.write(logging.WARNING, f"the job's code had not ended after {child.patience:g} s, and was stopped")
        job_log.write(logging.INFO, "job process stopped")
    death = death or Died(child.how_it_ended(), killed=(child.process.returncode or 0) < 0)
    job_log.write(logging.ERROR, death.reason)
    return death
