"""The life of jobs on the server: queued, run, finished, resumed and deleted."""

import asyncio
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeAlias

from msgspec import Raw, structs

from ..errors import Error, JobNotFound, JobStateError, NotAuthorized
from ..job.signed import left_out_warnings, started_event
from ..kit.roster import Member
from ..logs import log
from ..process.launch import Launcher
from ..process.task_owner import TaskOwner
from ..protocol.events import Event, Failure, JobFinished, Notice, RoundFinished, SiteActive, Status, WorkflowStarted
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.requests import JobInfo, Page
from ..supervision.commit_ledger import CommitLedger
from ..supervision.driver import Journal
from ..trust.certificates import Identity, Signed, Signer, holder_of
from ..trust.credentials import SERVER
from .bundles import Bundles
from .connections import Connections
from .job_streams import ServerJobStreams
from .scheduler import one_at_a_time, schedule
from .simulated_sites import wrong_kind
from .store import JobRecord, Store, StoredJob, StoreError
from .withdrawn_admins import require_standing

LONG_POLL = 20.0
MAX_QUEUED = 10_000
MAX_MESSAGE = 8000  # characters of an error in a list of jobs, which one site's words must not make too long to send


class Run(Protocol):
    order: Order
    activity: dict[str, SiteActive]
    heard: dict[str, float]

    @property
    def abort(self) -> Callable[[str], None]: ...

    async def run(self, launcher: Launcher, /) -> None: ...


Simulate: TypeAlias = Callable[[Order, CommitLedger, Journal], Run]
"""Runs a job on simulated sites."""


class Jobs:
    """`watch` sees every event of every job, and `on_ended` each job whose run is over."""

    def __init__(
        self,
        identity: Identity,
        store: Store,
        bundles: Bundles,
        gate: Connections,
        life: TaskOwner,
        directory_of: Callable[[str], Path],
        launcher_of: Callable[[Order], Launcher],
        simulate: Simulate | None,
    ) -> None:
        self._identity, self._store, self._bundles, self._gate = identity, store, bundles, gate
        self._life, self._directory_of, self._launcher_of, self._simulate = life, directory_of, launcher_of, simulate
        self.watch: Callable[[Event], None] = lambda event: None
        self.on_ended: Callable[[StoredJob], None] = lambda job: None
        self.runs: dict[str, Run] = {}
        self.hubs: dict[str, ServerJobStreams] = {}  # the runs that real sites take part in
        self._open: dict[str, StoredJob] = {}  # queued or running, in the order of the queue
        self._ticks: dict[str, int] = {}
        self._news: dict[str, asyncio.Event] = {}
        self._waited_for: dict[str, dict[str, str]] = {}  # as the queued jobs' followers last heard
        self._members: Mapping[str, Member] | None = None  # the roster against which the queue was last checked

    def pick_up(self) -> None:
        """Go on with what the last server on this store left."""
        for job in sorted(self._store.unfinished(), key=lambda job: job.record.queued):
            if job.order.simulated != (self._simulate is not None):
                self._end(job, Failure(Status.ABNORMAL, wrong_kind(job.order)))
                continue
            self._open[job.order.job] = job
            if job.record.status != Status.SUBMITTED:
                notice = Notice(time.time(), "server_restarted", None, None, "the job goes on from the last commit")
                self._journal(job, [notice], durable=False)
                self._start(job)
        self._members = None  # a site that was quick to connect has had an empty queue checked
        self.schedule()

    def submit(self, signed: Signed, order: Order, submitter: Signer) -> None:
        if len(self._open) >= MAX_QUEUED:
            raise JobStateError(f"{MAX_QUEUED:,} jobs are queued already. Abort some, or wait.")
        if order.attempt or self._store.knows(order.job):
            raise JobStateError(f"the id {order.job} has been used.")
        if not self._bundles.has(order.bundle):
            raise Error("the server does not have the job's bundle. Submit the job again.")
        now = time.time()
        self._queue(
            StoredJob(order, JobRecord(signed=signed, submitter=submitter, submitted=now, queued=now), CommitLedger()),
            *left_out_warnings(order),
        )

    def resume(self, job: StoredJob, signed: Signed, order: Order, by: str) -> None:
        record, outcome = job.record, job.ledger.outcome
        if record.status == Status.COMPLETED or order.job in self._open:
            raise JobStateError(f"job {order.job} is {record.status}. Only a failed or aborted job can be resumed.")
        if not job.order.same_job(order) or order.attempt != job.order.attempt + 1:
            raise JobStateError(f"job {order.job} can be resumed only with the code and settings that it had.")
        before = f"{outcome.failure.status}: {outcome.failure.message}" if outcome and outcome.failure else "a crash"
        job.order, record.signed, record.status, record.aborted = order, signed, Status.SUBMITTED, None
        record.queued, record.ended = time.time(), None
        job.ledger.reopen()
        self._queue(job, Notice(time.time(), "resumed", None, None, f"by {by}, after {before}"))

    def abort(self, job: StoredJob, reason: str) -> None:
        if run := self.runs.get(job.order.job):
            job.record.aborted = reason
            self._store.save(job)
            run.abort(reason)
        elif job.order.job in self._open:
            self._end(job, Failure(Status.ABORTED, reason))
            del self._open[job.order.job]
        else:
            raise JobStateError(f"job {job.order.job} is over already: {job.record.status}.")

    def require_ended(self, job: StoredJob) -> None:
        """Raises unless the job is over, and has not been resumed since it was looked up."""
        now = self.get(job.order.job)
        if job.order.job in self._open:
            raise JobStateError(f"job {job.order.job} is {now.record.status}. Abort it before you delete it.")
        if now.order != job.order:
            raise JobStateError(f"job {job.order.job} was resumed meanwhile. Delete it again.")

    def delete(self, job: StoredJob, unsaved: Mapping[str, CheckpointRef] | None = None) -> None:
        """All of its files here go but `models/`. `unsaved` are the models that no result site has written."""
        order = job.order
        self.require_ended(job)
        self._store.delete(order.job, [SERVER] if order.simulated else order.sites, unsaved)
        _clear(self._directory_of(order.job))
        if not self._store.uses(order.bundle):
            self._bundles.remove(order.bundle)

    def get(self, prefix: str) -> StoredJob:
        if prefix in self._open:
            return self._open[prefix]
        found = self._store.find(prefix.lower(), limit=6) if prefix else []
        if len(found) > 1:
            ids = ", ".join(job.order.job for job in found[:5])
            raise JobNotFound(f"{prefix!r} is the beginning of several jobs' ids: {ids}. Give more of the id.")
        if not found:
            raise JobNotFound(f"no job has an id that begins with {prefix!r}. list_jobs shows the ids.")
        return self._open.get(found[0].order.job, found[0])

    def describe(self, jobs: Sequence[StoredJob] | None = None) -> list[JobInfo]:
        """By default, of those that are queued or running."""
        waits = self._waits()
        chosen = self._open.values() if jobs is None else (self._open.get(job.order.job, job) for job in jobs)
        return [_info(job, waits.get(job.order.job, {})) for job in chosen]

    async def page(self, job: StoredJob, after: int, tick: int | None) -> Page:
        name = job.order.job
        events, next, whole = self._store.events(name, after)
        if not events and name in self._open and tick == self._ticks.get(name, 0):
            with suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL):
                    await self._news.setdefault(name, asyncio.Event()).wait()
            events, next, whole = self._store.events(name, after)
        activity = list(self.runs[name].activity.values()) if name in self.runs else []
        finished = whole and job.record.status.finished
        return Page(list(map(Raw, events)), next, finished, activity, self._ticks.get(name, 0), whole)

    def schedule(self) -> None:
        self._refuse_withdrawn()
        before, self._waited_for = self._waited_for, self._waits()
        for name, waits in self._waited_for.items():
            if not waits:
                self._start(self._open[name])
            if waits != before.get(name):
                self._publish(self._open[name], [])

    def _refuse_withdrawn(self) -> None:
        """End each queued job whose signer a new roster has shut out."""
        if (members := self._gate.roster.members()) is self._members:
            return
        self._members = members
        for job in [job for name, job in self._open.items() if name not in self.runs]:
            certificate = job.record.signed.certificate
            try:
                require_standing(members, certificate, job.order, job.record.submitter)
            except NotAuthorized as error:
                self._store.audit(holder_of(certificate).name, "start", job.order.job, f"refused: {error}")
                self._end(job, Failure(Status.CAN_NOT_SCHEDULE, str(error)))
                del self._open[job.order.job]

    def _waits(self) -> dict[str, dict[str, str]]:
        queue = [job.order for name, job in self._open.items() if name not in self.runs]
        if self._simulate is not None:
            return one_at_a_time(queue, bool(self.runs))
        return schedule(queue, [run.order for run in self.runs.values()], self._gate.capacity)

    def _queue(self, job: StoredJob, *events: Event) -> None:
        order = job.order
        started = started_event(order)
        self._store.save(job, [started, *events], resumed=order.attempt > 0)
        self._open[order.job] = job
        self._publish(job, [started, *events])
        self.schedule()

    def _start(self, job: StoredJob) -> None:
        order, record = job.order, job.record
        record.status = Status.DISPATCHED if record.status == Status.SUBMITTED else record.status
        record.started = record.started or time.time()
        first_view = job.ledger.view

        def journal(events: Sequence[Event], ledger: CommitLedger | None) -> None:
            if record.status == Status.DISPATCHED and job.ledger.view > first_view:
                record.status = Status.RUNNING
            # The end is told by `_run`, once the job can be deleted or resumed.
            self._journal(job, [e for e in events if not isinstance(e, JobFinished)], durable=ledger is not None)

        if self._simulate is not None:
            self.runs[order.job] = self._simulate(order, job.ledger, journal)
        else:
            hub = ServerJobStreams(
                self._identity, record.signed, order, job.ledger, journal, self._gate.transmit, self._gate.relay.admit
            )
            self.runs[order.job] = self.hubs[order.job] = hub
        if record.aborted is not None:  # and the server stopped before the job had
            self.runs[order.job].abort(record.aborted)
        self._life.create_task(self._run(job, self.runs[order.job]))

    async def _run(self, job: StoredJob, run: Run) -> None:
        order = job.order
        log.info("job %s (%s) starts", order.job, order.name, job=order.job)
        try:
            await run.run(self._launcher_of(order))
            assert job.ledger.outcome is not None
            self._journal(job, [job.ledger.outcome], durable=True)
        except Exception as error:  # no job may take the server, and so the other jobs, with it
            if isinstance(error, StoreError) or (isinstance(error, ExceptionGroup) and error.subgroup(StoreError)):
                return
            log.exception("job %s met an internal error", order.job, job=order.job)
            self._end(job, Failure(Status.ABNORMAL, "the server met an internal error, which it has logged"))
        finally:
            self._gate.relay.revoke(order.job)
            del self.runs[order.job]
            self.hubs.pop(order.job, None)
        log.info("job %s (%s) is %s", order.job, order.name, job.record.status, job=order.job)
        self._open.pop(order.job, None)
        self.on_ended(job)
        self.schedule()

    def _end(self, job: StoredJob, failure: Failure) -> None:
        job.ledger.outcome = JobFinished(failure, job.ledger.models())
        self._journal(job, [job.ledger.outcome], durable=True)

    def _journal(self, job: StoredJob, events: Sequence[Event], durable: bool) -> None:
        for event in events:
            if isinstance(event, WorkflowStarted):
                if job.record.workflow != event.name:
                    job.record.workflow, job.record.round = event.name, None
            elif isinstance(event, RoundFinished):
                job.record.round = event.round
            elif isinstance(event, JobFinished):
                job.record.status = event.failure.status if event.failure else Status.COMPLETED
                job.record.ended = time.time()
            elif isinstance(event, Notice) and event.kind == "frame_refused":
                self._gate.refusals.add(f"a peer of {event.site}", "send a frame", job.order.job, event.detail)
        lasting = [event for event in events if not isinstance(event, SiteActive)]
        if durable:
            self._store.save(job, lasting)
        elif lasting:
            self._store.append(job.order.job, lasting)
        self._publish(job, events)

    def _publish(self, job: StoredJob, events: Sequence[Event]) -> None:
        name = job.order.job
        self._ticks[name] = self._ticks.get(name, 0) + 1
        if job.record.status.finished:
            del self._ticks[name]
        if news := self._news.pop(name, None):
            news.set()
        for event in events:
            self.watch(event)


def _clear(directory: Path) -> None:
    with suppress(OSError):
        for path in directory.iterdir():
            if path.is_file() or path.is_symlink():
                path.unlink()
            elif path.name != "models":
                shutil.rmtree(path, ignore_errors=True)
        directory.rmdir()


def _info(job: StoredJob, waiting_for: dict[str, str]) -> JobInfo:
    order, record, outcome = job.order, job.record, job.ledger.outcome
    error = outcome.failure if outcome and record.status.finished else None
    return JobInfo(
        job_id=order.job,
        job_name=order.name,
        status=record.status,
        submitter=record.submitter.name,
        submitter_org=record.submitter.org,
        submit_time=record.submitted,
        start_time=record.started,
        end_time=record.ended,
        sites=order.sites,
        bundle=order.bundle,
        attempt=order.attempt,
        workflow=record.workflow,
        round=record.round,
        waiting_for=waiting_for,
        error=error and structs.replace(error, message=error.message[:MAX_MESSAGE]),
        simulated=order.simulated,
    )
