"""The process in which the backends `pool` and `ray` run a whole job but for its training code.

It holds the real coordinator, and every site's real agent and controllers, over the in-memory transport. It tells the
server's daemon the job's events and ledger, as a `Hub` would.
"""

import asyncio
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType

from ...errors import Error, describe
from ...execution.disclosure import Disclosure
from ...execution.loaded_job import LoadedJob
from ...job.load import load_job
from ...job.orders import job_of
from ...logs.job_log import open_log
from ...process.daemon_pipe import DaemonPipe
from ...process.reporter import JobReporter
from ...protocol.events import Event, Failure, JobFinished, Notice, SiteActive, Status
from ...protocol.messages import Commit, Died, Down, FromCode, FromJobProcess, Up
from ...protocol.pieces import Piece
from ...protocol.policy import ALLOW_ALL
from ...runtime.server_role import ServerRole
from ...runtime.shared_process import SharedProcess
from ...runtime.site_role import SiteRole
from ...runtime.task_runner import TaskRunner
from ...supervision.commit_ledger import CommitLedger
from ...supervision.driver import SupervisorDriver
from ...trust.credentials import SERVER
from ...wire.mailbox import Mailbox
from ...wire.memory_peers import MemoryPeers
from .dispatcher import Dispatcher
from .launcher import SPILL, AbortPool, JournalEntry, LedgerStored, PoolSetup
from .local_workers import local_workers
from .module_variables import digests_by_name, places_of
from .spill import Spill
from .worker import TaskResult, WorkerSetup

NEWS_SPACING = 0.1  # seconds for which changes of the sites' actions are gathered


class PooledEngine:
    def __init__(self, founding: PoolSetup, job: LoadedJob, daemon: DaemonPipe) -> None:
        self._founding, self._job, self._daemon = founding, job, daemon
        self._loop, self._sites = asyncio.get_running_loop(), Path(founding.sites_directory)
        self._spill = Spill(Path(founding.directory, SPILL))
        self._pool = Dispatcher(self._spill, self._on_done, self._on_death)
        self._boxes: dict[str, Mailbox] = {}
        self._news: dict[str, SiteActive] = {}
        self._shared_modules = _shared_modules(job)
        self._variables = digests_by_name(self._shared_modules)
        self.coordinator = SupervisorDriver(job.sites, founding.ledger, self._journal, self._send, lambda site: None)
        self._agents = {site: JobReporter(site, None, partial(self._receive, site)) for site in (*job.sites, SERVER)}

    async def run(self) -> None:
        founding = self._founding
        workshop = WorkerSetup(
            order=founding.order,
            bundle=founding.bundle,
            server_directory=founding.directory,
            sites_directory=founding.sites_directory,
            scratch=str(Path(founding.directory, SPILL)),
            data=founding.data,
        )
        if founding.backend.name == "ray":
            from .ray_workers import ray_workers as workers
        else:
            workers = local_workers
        self._loop.add_reader(self._daemon.socket, lambda: self._daemon.has_message() and self._hear())
        async with (
            workers(founding.backend, workshop, self._on_logged) as slots,
            asyncio.TaskGroup() as group,
        ):
            serving = group.create_task(self._pool.serve(slots))
            for site, agent in self._agents.items():
                group.create_task(agent.run(_PooledSite(self, site)))
            await self.coordinator.run()
            serving.cancel()

    async def run_role(self, site: str, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> None:
        tasks = TaskRunner(
            self._job, site, self._directory_of(site), self._pool.run, asyncio.to_thread, tell, reuse=False
        )
        kind = ServerRole if site == SERVER else SiteRole
        role = kind(
            lambda hooks: MemoryPeers(site, self._boxes),
            tasks,
            tell,
            rules=ALLOW_ALL,
            disclosure=Disclosure(share_logs=True),
            shared=SharedProcess(self._spill.write_model),
        )
        await role.run(inbox.get)

    def _directory_of(self, site: str) -> Path:
        return Path(self._founding.directory) if site == SERVER else self._sites / site

    def _receive(self, site: str, message: Up) -> None:
        if isinstance(message, Commit | Piece) and (fault := self._shared_variable_fault()):
            self._loop.call_soon(self.coordinator.receive, SERVER, Died(fault))  # so that nothing of it is committed
        else:
            self._loop.call_soon(self.coordinator.receive, site, message)

    def _send(self, site: str, message: Down) -> None:
        self._agents[site].from_server(message)

    def _journal(self, events: Sequence[Event], ledger: CommitLedger | None) -> None:
        if len(events) == 1 and isinstance(active := events[0], SiteActive):
            if not self._news:
                self._loop.call_later(NEWS_SPACING, self._send_news)
            self._news[active.site] = active
            return
        self._daemon.tell(JournalEntry(list(events), ledger))
        while ledger is not None and not self._hear():  # it must be stored before it is acted on
            pass

    def _shared_variable_fault(self) -> str | None:
        for name, digest in digests_by_name(self._shared_modules).items():
            if digest != self._variables.get(name):
                return (
                    f"the workflow changed {name}, which all sites share on the backend {self._founding.backend.name}. "
                    "Keep such values in the controller or in ctx.state, or use the backend processes."
                )
        return None

    def _hear(self) -> bool:
        """Take one message from the daemon, and say whether it confirms a ledger."""
        try:
            message: AbortPool | LedgerStored = self._daemon.read(AbortPool | LedgerStored)
        except EOFError:
            self._loop.remove_reader(self._daemon.socket)
            if self._founding.ledger.outcome is None:
                os._exit(0)  # the workers' watchdogs end them
            return True
        if isinstance(message, AbortPool):
            self._loop.call_soon(self.coordinator.abort, message.reason)
        return isinstance(message, LedgerStored)

    def _send_news(self) -> None:
        news, self._news = self._news, {}
        self._daemon.tell(JournalEntry(list(news.values())))

    def _on_logged(self, logged: FromCode) -> None:
        self._agents[logged.site or SERVER].from_worker(logged)

    def _on_done(self, site: str, done: TaskResult) -> None:
        for logged in done.logged:
            self._on_logged(logged)
        if done.output or done.outcome.error:
            with open_log(self._directory_of(site), site, self._job.id) as site_log:
                for line in filter(None, done.output.splitlines()):
                    site_log.write(logging.INFO, line, source="output")
                if done.outcome.error:
                    site_log.write(logging.ERROR, done.outcome.error)

    def _on_death(self, site: str | None, detail: str) -> None:
        self._journal([Notice(time.time(), "worker_died", site, None, detail)], None)


@dataclass(frozen=True)
class _PooledSite:
    """The `ProcessRunner` of a site, or of the server, whose role runs in the engine's own process."""

    engine: PooledEngine
    site: str
    card = None

    async def run_process(self, inbox: asyncio.Queue[Down], tell: Callable[[FromJobProcess], None]) -> Died:
        await self.engine.run_role(self.site, inbox, tell)
        return Died("its worker has stopped")


def _shared_modules(job: LoadedJob) -> dict[str, ModuleType]:
    """The job's own modules in this process, if any of them defines a site's half of a workflow."""
    own = {name: module for name, module in list(sys.modules.items()) if _is_own(module, job)}
    clients = (workflow.controller.client for workflow in job.workflows)
    return own if any(client and client.__module__ in own for client in clients) else {}


def _is_own(module: object, job: LoadedJob) -> bool:
    return any(Path(place).is_relative_to(job.folder) for place in places_of(module))


async def _main(daemon: DaemonPipe) -> None:
    founding: PoolSetup = daemon.read(PoolSetup)
    order, folder = founding.order, Path(founding.directory, "code")
    sys.path.insert(0, str(folder))

    try:
        job = job_of(load_job(folder, order.overrides, order.sites, started=True), order.job, order.sites)
        job = replace(job, bundle=order.bundle)
        founding.backend.check_executor(job.executor)
        await PooledEngine(founding, job, daemon).run()
    except* Error as errors:
        status = Status.ABNORMAL if founding.ledger.begun else Status.FAILED_TO_RUN
        founding.ledger.outcome = JobFinished(Failure(status, describe(errors)), founding.ledger.models())
        daemon.tell(JournalEntry([founding.ledger.outcome], founding.ledger))


if __name__ == "__main__":
    gc.set_threshold(50_000, 20, 100)  # or the collector's passes over all sites' objects would make rounds quadratic
    with suppress(EOFError):
        asyncio.run(_main(DaemonPipe(int(sys.argv.pop()))))
