"""The life of jobs on the server: queued, run, finished, resumed and deleted."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Raw

from ..disk import remove_tree
from ..errors import ConfigError, Error, JobNotFound, JobStateError, NotAuthorized
from ..job.integration import integration_of
from ..job.signed import left_out_warnings, started_event
from ..job_store.opening import require_no_loss
from ..job_store.store import JobRecord, Store, StoredJob, StoreError
from ..kit.roster import Member, Roster
from ..logs import log
from ..process.job_query import JobNotLoaded
from ..process.launch import Launcher
from ..process.task_owner import TaskOwner
from ..protocol.events import Event, Failure, JobFinished, Notice, RoundFinished, SiteActive, Status, WorkflowStarted
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.plan import Plan
from ..protocol.requests import Forget, JobInfo, Page, Recall
from ..storage.expired_files import require_not_expired
from ..storage.receipts import OUTPUTS
from ..storage.room import RoomWatch
from ..storage.site_files import FILES
from ..supervision.commit_ledger import CommitLedger
from ..supervision.stopping import note_stop
from ..supervision.waiting.waiter import SiteWaiter
from ..trust.certificates import Signed, Signer, holder_of
from ..trust.credentials import SERVER
from .bundles import Bundles
from .job_log_lines import log_event, log_start
from .job_status import JobChanges, job_info
from .refusal_audit import RefusalAudit
from .reopening import needs_plans, quorum_of, resume_ledger
from .sites.interface import Run, Sites, Waits, wrong_kind
from .sites.job_queue import JobQueue
from .sites.offers import Offers
from .withdrawn_admins import require_standing

LONG_POLL = 20.0  # seconds for which a request for events waits if there is nothing new
MAX_QUEUED = 10_000
FIRST_ANSWERS = 5.0  # seconds for which the reply to a submission waits for the sites' answers


class Jobs:
    """The server's jobs. It keeps the queue, starts a run for each job in its turn, and stores what the runs report."""

    def __init__(
        self,
        *,
        store: Store,
        bundles: Bundles,
        min_free_mib: int | None,
        roster: Roster,
        refusals: RefusalAudit,
        sites: Sites,
        sites_of: Callable[[Order], Sites],
        offers: Offers,
        tasks: TaskOwner,
        directory_of: Callable[[str], Path],
        launcher_of: Callable[[Order], Launcher],
        note_end: Callable[[str], None],
    ) -> None:
        self._store = store
        self._bundles = bundles
        self._min_free_mib = min_free_mib
        self._room = RoomWatch(store.directory, self.schedule, tasks.create_task)
        self._roster = roster
        self._refusals = refusals
        self._sites = sites
        self._sites_of = sites_of
        self._offers = offers
        offers.on_answers = self.schedule
        self._tasks = tasks
        self._directory_of = directory_of
        self._launcher_of = launcher_of
        self._note_end = note_end
        self.on_event: Callable[[Event], None] = lambda event: None
        """Called with every event of every job."""
        self.on_ended: Callable[[StoredJob], None] = lambda job: None
        """Called with each job whose run is over."""
        self.runs: dict[str, Run] = {}
        """The running jobs by id, and those that have stopped to wait for sites."""
        self._job_queue = JobQueue(self._waits, offers, start=self._start, on_news=lambda job: self._publish(job, []))
        self._open = self._job_queue.jobs  # queued or running
        self._changes = JobChanges()
        self._members: Mapping[str, Member] | None = None  # the roster against which the queue was last checked

    def pick_up(self) -> None:
        """Go on with the jobs that were queued or running when the last server on this store stopped."""
        for job in sorted(self._store.unfinished(), key=lambda job: job.record.queued):
            if self._sites_of(job.order) is not self._sites:
                self._end(job, Failure(Status.ABNORMAL, wrong_kind(job.order)))
                continue
            self._job_queue.add(job, self._sites.daemons(job.order))
            if job.record.status != Status.SUBMITTED or job.ledger.is_waiting:
                detail = "the job still waits" if job.ledger.is_waiting else "the job goes on from the last commit"
                self._journal(job, [Notice(time.time(), "server_restarted", None, None, detail)], durable=False)
                self._open_run(job)
        # A site that connected early has had the queue checked against the roster while it was still empty.
        self._members = None
        self.schedule()

    def submit(self, signed: Signed, order: Order, submitter: Signer) -> None:
        require_no_loss(self._store.directory)
        if len(self._open) >= MAX_QUEUED:
            raise JobStateError(f"{MAX_QUEUED:,} jobs are queued already. Abort some, or wait.")
        if order.attempt or self._store.knows(order.job):
            raise JobStateError(f"the id {order.job} has been used.")
        if not self._bundles.has(order.bundle):
            raise Error("the server lacks the job's code: it is damaged, or gone after keep_days. Submit its folder.")
        now = time.time()
        record = JobRecord(signed=signed, submitter=submitter, submitted=now, queued=now)
        self._queue(StoredJob(order, record, CommitLedger()), *left_out_warnings(order))

    async def plans_for_resume(self, job: StoredJob, order: Order) -> Sequence[Plan]:
        """Load the job with the order's changes, if `resume` needs that. Raises ConfigError if they do not fit it."""
        self._require_resumable(job, order)
        if not needs_plans(job.ledger, job.order, order):
            return ()
        try:
            return await self._launcher_of(order).plans()
        except (JobNotLoaded, OSError) as error:
            cause = error.cause if isinstance(error, JobNotLoaded) else error.strerror
            raise ConfigError(f"cannot resume job {order.job}: {cause}") from None

    def resume(self, job: StoredJob, signed: Signed, order: Order, by: str, plans: Sequence[Plan]) -> None:
        """Queue the next attempt at a job that has ended. `by` names the admin."""
        self._require_resumable(job, order)
        record = job.record
        events = resume_ledger(job.ledger, job.order, order, plans, by=by, now=time.time())
        if plans:
            record.quorum = quorum_of(plans[job.ledger.workflow :], order.sites)
        for event in events:
            if isinstance(event, WorkflowStarted) and job.ledger.checkpoint:
                record.workflow = event.name
                record.round = job.ledger.checkpoint.round
        job.order = order
        record.signed = signed
        record.status = Status.SUBMITTED
        record.queued = time.time()
        record.aborted = None
        record.ended = None
        self._queue(job, *events)

    def _require_resumable(self, job: StoredJob, order: Order) -> None:
        if reason := integration_of(job.order.layout).why_no_resume:
            raise JobStateError(f"job {order.job} cannot be resumed: {reason}.")
        if order.job in self._open:
            raise JobStateError(f"job {order.job} is {job.record.status}. Only a job that has ended can be resumed.")
        if not job.order.same_job(order) or order.attempt != job.order.attempt + 1:
            raise JobStateError(f"job {order.job} can be resumed only with the code and settings that it had.")
        require_not_expired(self._directory_of(order.job), f"job {order.job} cannot be resumed at the server")

    def stop(self, job: StoredJob, by: str) -> None:
        """Have the job's training end at its next commit. `by` names the admin."""
        if job.order.job in self._open and (reason := integration_of(job.order.layout).why_no_stop):
            raise JobStateError(f"job {job.order.job} cannot be stopped: {reason}.")
        if run := self.runs.get(job.order.job):
            run.stop(by)
        elif job.order.job in self._open:
            self._journal(job, note_stop(job.ledger, by), durable=True)
        else:
            raise JobStateError(f"job {job.order.job} is over already: {job.record.status}.")

    def abort(self, job: StoredJob, reason: str) -> None:
        if run := self.runs.get(job.order.job):
            job.record.aborted = reason
            self._store.save(job)
            run.abort(reason)
        elif job.order.job in self._open:
            self._end_queued(job, Failure(Status.ABORTED, reason))
            self.schedule([])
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
        """Remove an ended job, and its files but for results. `unsaved` are the models that no site has written."""
        order = job.order
        self.require_ended(job)
        request = Forget(order.job, dict(unsaved or {}), Recall(order.job, job.ledger.line, len(job.ledger.reopened)))
        # The store remembers a deleted id by its sites, so a job without daemons is listed under the server's name.
        self._store.delete(order.job, self._sites_of(order).daemons(order) or [SERVER], request)
        _clear(self._directory_of(order.job))
        if not self._store.uses(order.bundle):
            self._bundles.remove(order.bundle)

    def get(self, prefix: str) -> StoredJob:
        """The one job whose id begins with `prefix`."""
        if prefix in self._open:
            return self._open[prefix]
        found = self._store.find(prefix.lower(), limit=6) if prefix else []
        if len(found) > 1:
            ids = ", ".join(job.order.job for job in found[:5])
            raise JobNotFound(f"{prefix!r} is the beginning of several jobs' ids: {ids}. Give more of the id.")
        if not found:
            raise JobNotFound(f"no job has an id that begins with {prefix!r}. list_jobs shows the ids.")
        return self._open.get(found[0].order.job, found[0])

    def open_jobs(self) -> Iterable[StoredJob]:
        """Those that are queued or running."""
        return self._open.values()

    def open_order(self, job_id: str) -> Order | None:
        """The order of the job with that whole id, if it is queued or running."""
        return self._open[job_id].order if job_id in self._open else None

    async def first_answers(self, job_id: str) -> None:
        """Wait a little for the sites' answers about a new job, so that its submitter can be told what it waits for."""
        await self._offers.first_answers(job_id, FIRST_ANSWERS)

    def describe(self, jobs: Sequence[StoredJob] | None = None) -> list[JobInfo]:
        """What an admin is told of these jobs, by default of those that are queued or running."""
        chosen = list(self._open.values()) if jobs is None else [self._open.get(job.order.job, job) for job in jobs]
        waits = self._job_queue.waiting_for([job.order.job for job in chosen])
        return [job_info(job, waits.get(job.order.job, {}), self._delayed_by(job)) for job in chosen]

    async def page(self, job: StoredJob, after: int, tick: int | None) -> Page:
        """The job's events after the one numbered `after`. If nothing is new since `tick`, it waits a while first."""
        job_id = job.order.job
        events, last, whole = self._store.events(job_id, after)
        if not events and job_id in self._open and tick == self._changes.tick(job_id):
            await self._changes.wait(job_id, LONG_POLL)
            events, last, whole = self._store.events(job_id, after)
        return Page(
            events=list(map(Raw, events)),
            next=last,
            finished=whole and job.record.status.finished,
            activity=list(self.runs[job_id].activity.values()) if job_id in self.runs else [],
            tick=self._changes.tick(job_id),
            whole=whole,
        )

    def schedule(self, changed: Collection[str] | None = None) -> None:
        """Start each queued job that can start, and tell the others' followers if they wait for something else.

        `changed` names the only jobs of which there is news, so that a request about one costs no pass over all.
        """
        self._refuse_withdrawn()
        for job in self._job_queue.queued(changed):
            if failure := self._offers.refusal(job):
                self._end_queued(job, failure)
        self._job_queue.review(changed)

    def _refuse_withdrawn(self) -> None:
        """End each queued job whose signer a new roster has shut out."""
        members = self._roster.members()
        if members is self._members:
            return
        self._members = members
        for job in self._job_queue.queued():
            certificate = job.record.signed.certificate
            try:
                require_standing(members, certificate, job.order, job.record.submitter)
            except NotAuthorized as error:
                self._store.audit(holder_of(certificate).name, "start", job.order.job, f"refused: {error}")
                self._end_queued(job, Failure(Status.CAN_NOT_SCHEDULE, str(error)))

    def _waits(self, queue: Sequence[Order], running: Sequence[Order]) -> Waits:
        if queue and (shortage := self._room.shortage(0, self._min_free_mib)):
            return {order.job: {SERVER: shortage} for order in queue}
        return self._sites.waits(queue, running)

    def _queue(self, job: StoredJob, *events: Event) -> None:
        order = job.order
        job.record.committed = None
        started = started_event(order)
        self._store.save(job, [started, *events], resumed=order.attempt > 0)
        self._job_queue.add(job, self._sites.daemons(job.order))
        self._publish(job, [started, *events])
        self.schedule([order.job])

    def _end_queued(self, job: StoredJob, failure: Failure) -> None:
        if waiter := self._waiter_of(job):
            waiter.end(failure)  # and its run then stops the job's processes
        else:
            self._end(job, failure)
            self._job_queue.remove(job.order.job, was_deployed=False)

    def _delayed_by(self, job: StoredJob) -> dict[str, str]:
        run = self.runs.get(job.order.job)
        return run.delayed_by() if run else {}

    def _waiter_of(self, job: StoredJob) -> SiteWaiter | None:
        """What ends the wait of a queued job that has run, and has stopped since sites were away."""
        return self.runs[job.order.job].waiter if job.ledger.is_waiting else None

    def _start(self, job: StoredJob) -> None:
        job.record.status = Status.DISPATCHED
        if waiter := self._waiter_of(job):
            waiter.go_on()
        else:
            self._open_run(job)

    def _open_run(self, job: StoredJob) -> None:
        record = job.record
        record.started = record.started or time.time()
        record.committed = record.committed or time.time()
        first_view = job.ledger.view
        last_commit = _last_commit(job)

        def journal(events: Sequence[Event], ledger: CommitLedger | None) -> None:
            nonlocal first_view, last_commit
            if _last_commit(job) not in (None, last_commit):
                last_commit = _last_commit(job)
                record.committed = time.time()
            if job.ledger.is_waiting:
                record.status = Status.SUBMITTED
                first_view = job.ledger.view
            elif record.status == Status.DISPATCHED and job.ledger.view > first_view:
                record.status = Status.RUNNING
            # JobFinished is held back until `_run` has seen the run end, so that whoever hears of it can at once
            # delete or resume the job.
            others = [event for event in events if not isinstance(event, JobFinished)]
            self._journal(job, others, durable=ledger is not None)

        run = self._sites.open_run(job, journal)
        self.runs[job.order.job] = run
        if run.waiter is not None:
            run.waiter.on_change = lambda: self.schedule([job.order.job])
        if record.aborted is not None:  # the last server stopped before the abort had taken effect
            run.abort(record.aborted)
        self._tasks.create_task(self._run(job, run))

    async def _run(self, job: StoredJob, run: Run) -> None:
        order = job.order
        log_start(order, job.record.submitter.name)
        try:
            await run.run(self._launcher_of(order))
            assert job.ledger.outcome is not None
            self._journal(job, [job.ledger.outcome], durable=True)
        except Exception as error:  # no job may take the server, and so the other jobs, with it
            if isinstance(error, StoreError) or (isinstance(error, ExceptionGroup) and error.subgroup(StoreError)):
                return  # the server is stopping, and the next one goes on with the job
            log.exception("job %s met an internal error", order.job, job=order.job)
            self._end(job, Failure(Status.ABNORMAL, "the server met an internal error, which it has logged"))
        finally:
            self._sites.close_run(order)
            del self.runs[order.job]
        self._job_queue.remove(order.job, was_deployed=not job.ledger.is_waiting)
        self.on_ended(job)
        self.schedule()

    def _end(self, job: StoredJob, failure: Failure) -> None:
        job.ledger.outcome = JobFinished(failure, job.ledger.models())
        self._journal(job, [job.ledger.outcome], durable=True)

    def _journal(self, job: StoredJob, events: Sequence[Event], durable: bool) -> None:
        """Enter the events in the job's record, store them and publish them. If `durable`, the ledger is stored too."""
        for event in events:
            if isinstance(event, WorkflowStarted):
                if job.record.workflow != event.name:
                    job.record.workflow = event.name
                    job.record.round = None
            elif isinstance(event, RoundFinished):
                job.record.round = event.round
            elif isinstance(event, JobFinished):
                job.record.status = event.failure.status if event.failure else Status.COMPLETED
                job.record.ended = time.time()
                self._note_end(job.order.job)
            elif isinstance(event, Notice) and event.kind == "frame_refused":
                self._refusals.add(f"a peer of {event.site}", "send a frame", job.order.job, event.detail)
        lasting = [event for event in events if not isinstance(event, SiteActive)]
        if durable:
            self._store.save(job, lasting)
        elif lasting:
            self._store.append(job.order.job, lasting)
        for event in events:
            log_event(job.order, event)
        self._publish(job, events)

    def _publish(self, job: StoredJob, events: Sequence[Event]) -> None:
        self._changes.note(job.order.job, finished=job.record.status.finished)
        for event in events:
            self.on_event(event)


def _last_commit(job: StoredJob) -> tuple[int, int] | None:
    """The view and round of the current workflow's checkpoint."""
    checkpoint = job.ledger.checkpoint
    return (checkpoint.view, checkpoint.round) if checkpoint else None


def _clear(directory: Path) -> None:
    """Remove all but `models/`, `outputs/` and `files/` from a job's folder, and the folder if it is then empty."""
    with suppress(OSError):
        for path in directory.iterdir():
            if path.is_file() or path.is_symlink():
                path.unlink()
            elif path.name not in ("models", OUTPUTS, FILES):
                remove_tree(path)
        directory.rmdir()
