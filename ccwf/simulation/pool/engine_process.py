"""The engine's process, in which the backends `pool` and `ray` run all of a job except its functions and scripts.

The server's daemon starts it (`launcher.py`), and stores the events and the ledger that it sends.
"""

import asyncio
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from ...errors import Error, describe
from ...execution.disclosure import Disclosure
from ...execution.loaded_job import LoadedJob
from ...gate.control_gate import ControlGate
from ...gate.kept_files import warning_of_kept_files
from ...gate.record import SENT, SentRecord
from ...gate.task_gate import TaskGate
from ...job.load import load_job
from ...job.orders import job_of
from ...logs.job_log import open_log
from ...process.daemon_pipe import DaemonPipe
from ...process.reporter import JobReporter
from ...protocol.events import Event, Failure, JobFinished, Notice, SiteActive, Status
from ...protocol.messages import Commit, Died, Down, FromCode, FromJobProcess, LogLine, Progressed, Up
from ...protocol.pieces import Piece
from ...protocol.policy import ALLOW_ALL, SiteRules, rules_for
from ...runtime.role import RoleSetup
from ...runtime.server_role import ServerRole
from ...runtime.shared_process import SharedProcess
from ...runtime.site_role import SiteRole
from ...runtime.task_runner import TaskRunner
from ...supervision.commit_ledger import CommitLedger
from ...supervision.driver import SupervisorDriver
from ...tensors.frozen.known_parts import KnownParts
from ...trust.credentials import SERVER
from ...wire.memory_peers import MemoryPeers
from ..backend import Backend
from .dispatcher import Dispatcher, OpenSlot
from .hung_workers import HangWatch
from .launcher import SPILL, AbortPool, JournalEntry, LedgerStored, PoolSetup, StopPool
from .local_workers import local_workers
from .shared_variables import SharedVariables
from .spill import Spill
from .worker import TaskResult, WorkerSetup

ACTIVITY_SPACING = 0.1  # seconds for which changes of the sites' actions are gathered into one message
Workers: TypeAlias = Callable[
    [Backend, WorkerSetup, Callable[[FromCode], None]], AbstractAsyncContextManager[list[OpenSlot]]
]


class PooledEngine:
    """A whole federation in one event loop: the real supervisor, and every site's real reporter and controllers.

    They talk in memory, without keys or sockets. Each call of the job's code goes through the `Dispatcher` to a worker.
    """

    def __init__(self, setup: PoolSetup, job: LoadedJob, daemon: DaemonPipe) -> None:
        self._setup = setup
        self._job = job
        self._daemon = daemon
        self._site_rules = rules_for(setup.rules or ALLOW_ALL, secure=job.secure, private=bool(job.privacy))
        self._loop = asyncio.get_running_loop()
        self._sites_directory = Path(setup.sites_directory)
        self._spill = Spill(Path(setup.directory, SPILL))
        self._hangs = HangWatch(job.plans, lambda: self._reporters[SERVER].from_job_process(Progressed()))
        self._dispatcher = Dispatcher(self._spill, self._hangs, self._on_task_done, self._on_worker_died)
        self._peers: dict[str, MemoryPeers] = {}
        self._known_parts = KnownParts(asyncio.to_thread)
        self._unsent_activity: dict[str, SiteActive] = {}
        self._shared_variables = SharedVariables(job)
        self._driver = SupervisorDriver(
            job.id,
            job.sites,
            setup.ledger,
            self._journal,
            send=self._send,
            deploy=lambda site: None,  # `run` starts every site's role, and a config task is all that one needs anew
        )
        self._reporters = {site: JobReporter(site, None, self._way_to_server(site)) for site in (*job.sites, SERVER)}
        self._task_gates = {
            site: TaskGate(site, self._rules_of(site), job.plans, partial(self._from_task_gate, site))
            for site in self._reporters
        }

    async def run(self, workers: Workers) -> None:
        setup = self._setup
        worker_setup = WorkerSetup(
            order=setup.order,
            bundle=setup.bundle,
            server_directory=setup.directory,
            sites_directory=setup.sites_directory,
            scratch=str(Path(setup.directory, SPILL)),
            data=setup.data,
            node_config=setup.node_config,
            max_log_mib=setup.max_log_mib,
            share_logs=self._site_rules.share_logs
            or bool(self._job.privacy),  # whose gate keeps a sum's error in the log
        )
        self._loop.add_reader(self._daemon.socket, self._on_readable)
        async with (
            workers(setup.backend, worker_setup, self._on_logged) as slots,
            asyncio.TaskGroup() as group,
        ):
            serving = group.create_task(self._dispatcher.serve(slots))
            for site, reporter in self._reporters.items():
                group.create_task(reporter.run(_PooledSite(self, site)))
            await self._driver.run()
            serving.cancel()

    async def run_role(self, site: str, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> None:
        """Do what the job process of that site, or of the server, would do, until cancelled."""
        rules = self._rules_of(site)
        tasks = TaskRunner(
            self._job,
            site,
            self._directory_of(site),
            warning_of_kept_files(self._dispatcher.run, self._directory_of(site), rules, self._job.plans, tell),
            asyncio.to_thread,
            tell,
            gate=self._task_gates[site],
            reuse=False,
            known_parts=self._known_parts,
        )
        role_class = ServerRole if site == SERVER else SiteRole
        setup = RoleSetup(
            connect=lambda hooks: MemoryPeers(site, self._peers),
            tasks=tasks,
            emit=tell,
            rules=rules,
            disclosure=Disclosure(share_logs=rules.share_logs, job=self._job.id, data=self._setup.data.get(site)),
            shared=SharedProcess(self._spill.write_once),
            record=self._record_of(site),
        )
        await role_class(setup).run(inbox.get)

    def _from_task_gate(self, site: str, message: FromJobProcess) -> None:
        """Take a message as the site's daemon would, which writes the entries for the log itself."""
        if isinstance(message, LogLine):
            with open_log(self._directory_of(site), site, self._job.id, self._setup.max_log_mib) as site_log:
                site_log.write(message.level, message.event, message.fields)
        else:
            self._reporters[site].from_job_process(message)

    def _rules_of(self, site: str) -> SiteRules:
        return ALLOW_ALL if site == SERVER else self._site_rules

    def _record_of(self, site: str) -> SentRecord | None:
        if site == SERVER or self._setup.rules is None:
            return None
        return SentRecord(self._directory_of(site) / SENT, durable=False)

    def _way_to_server(self, site: str) -> Callable[[Up], None]:
        """Return the function by which a site's reporter sends: through a gate, if the site keeps a record."""
        if (record := self._record_of(site)) is None:
            return partial(self._receive, site)
        gate = ControlGate(site, record, knows=lambda job: True)
        return lambda message: self._receive(site, gate.to_server(self._job.id, message))

    def _directory_of(self, site: str) -> Path:
        return Path(self._setup.directory) if site == SERVER else self._sites_directory / site

    def _receive(self, site: str, message: Up) -> None:
        """Pass a reporter's message to the driver. That is deferred, since the driver may be sending right now."""
        if isinstance(message, Commit | Piece) and (variable := self._shared_variables.first_changed()):
            backend = self._setup.backend
            fault = (
                f"the workflow changed {variable}, which all sites share {'with' if backend.debug else 'on'} "
                f"{backend.title}. Keep such values in the controller or in ctx.state, or use the backend processes."
            )
            self._loop.call_soon(self._driver.receive, SERVER, Died(fault))  # in place of the commit, which is tainted
        else:
            self._loop.call_soon(self._driver.receive, site, message)

    def _send(self, site: str, message: Down) -> None:
        self._reporters[site].from_server(message)

    def _journal(self, events: Sequence[Event], ledger: CommitLedger | None) -> None:
        """Send events to the daemon. With a ledger, block the whole loop until the daemon has stored it."""
        if len(events) == 1 and isinstance(active := events[0], SiteActive):
            if not self._unsent_activity:
                self._loop.call_later(ACTIVITY_SPACING, self._send_activity)
            self._unsent_activity[active.site] = active
            return
        self._daemon.tell(JournalEntry(list(events), ledger))
        while ledger is not None and not self._read_from_daemon():  # a ledger must be stored before it is acted on
            pass

    def _on_readable(self) -> None:
        if self._daemon.has_message():  # `_journal` may have taken it meanwhile
            self._read_from_daemon()

    def _read_from_daemon(self) -> bool:
        """Take one message from the daemon, and return whether the wait for a ledger to be stored is over."""
        try:
            message: AbortPool | StopPool | LedgerStored = self._daemon.read(AbortPool | StopPool | LedgerStored)
        except EOFError:
            self._loop.remove_reader(self._daemon.socket)
            if self._setup.ledger.outcome is None:
                os._exit(0)  # the daemon is gone. Each worker's watchdog (process/child.py) then ends that worker.
            return True
        if isinstance(message, AbortPool):
            self._loop.call_soon(self._driver.abort, message.reason)
        elif isinstance(message, StopPool):
            self._loop.call_soon(self._driver.stop, message.by)
        return isinstance(message, LedgerStored)

    def _send_activity(self) -> None:
        self._daemon.tell(JournalEntry(list(self._unsent_activity.values())))
        self._unsent_activity.clear()

    def _on_logged(self, logged: FromCode) -> None:
        self._hangs.progressed()
        self._task_gates[logged.site or SERVER].from_code(logged)

    def _on_task_done(self, site: str, done: TaskResult) -> None:
        for logged in done.logged:
            self._on_logged(logged)
        if done.output or done.outcome.error:
            with open_log(self._directory_of(site), site, self._job.id, self._setup.max_log_mib) as site_log:
                for line in filter(None, done.output.splitlines()):
                    site_log.write(logging.INFO, line, source="output")
                if done.outcome.error:
                    site_log.write(logging.ERROR, done.outcome.error)

    def _on_worker_died(self, site: str | None, detail: str) -> None:
        self._journal([Notice(time.time(), "worker_died", site, None, detail)], None)


@dataclass(frozen=True)
class _PooledSite:
    """The `ProcessRunner` of a site, or of the server, whose role runs in the engine's own process."""

    engine: PooledEngine
    site: str
    card = None

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        await self.engine.run_role(self.site, inbox, tell)
        return Died("its role has stopped")


async def _main(daemon: DaemonPipe) -> None:
    setup: PoolSetup = daemon.read(PoolSetup)
    sys.path.insert(0, str(Path(setup.directory, "code")))
    if setup.backend.name == "ray":
        from .ray_workers import ray_workers as workers
    else:
        workers = local_workers
    await run_engine(setup, daemon, workers)


async def run_engine(setup: PoolSetup, daemon: DaemonPipe, workers: Workers) -> None:
    """Run the job to its end. Its folder must be first on the import path."""
    order = setup.order
    folder = Path(setup.directory, "code")
    try:
        spec = load_job(folder, order.overrides_in_force, order.sites, started=True)
        job = job_of(spec, order.job, order.sites, attempt=order.attempt)
        job = replace(job, bundle=order.bundle, start_from=order.start_from, reopenings=order.reopenings)
        setup.backend.check_executor(job.executor)
        await PooledEngine(setup, job, daemon).run(workers)
    except* Error as errors:
        status = Status.ABNORMAL if setup.ledger.begun else Status.FAILED_TO_RUN
        setup.ledger.outcome = JobFinished(Failure(status, describe(errors)), setup.ledger.models())
        daemon.tell(JournalEntry([setup.ledger.outcome], setup.ledger))


if __name__ == "__main__":
    gc.freeze()  # the collector then skips the imported modules, which would be most of the work of exiting
    # Collect garbage seldom. Each pass goes over all sites' objects, so frequent ones make a round quadratic.
    gc.set_threshold(50_000, 20, 100)
    with suppress(EOFError):
        asyncio.run(_main(DaemonPipe(int(sys.argv.pop()))))
