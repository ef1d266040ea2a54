"""Asking the sites' daemons whether they will run the open jobs, and remembering what they said.

A job starts only on fresh answers, so one that a site's owner has yet to approve stays in the queue. The answers are
kept in memory alone: the sites store their decisions, and a server that has restarted asks again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from ...errors import Error, Unreachable
from ...job_store.store import StoredJob
from ...process.task_owner import TaskOwner
from ...protocol import requests as r
from ...protocol.events import Failure, Status
from ..connections import Connections

PATIENCE = 10.0  # seconds for a site's answer, after which no job keeps its places for it
GIVEN_UP = 120.0  # seconds after which an unanswered request has failed
RETRY = 5.0  # seconds after a request to a connected site has failed
FETCH_PATIENCE = 600.0  # seconds for which a tolerant job waits for a site that is fetching its starting model
BATCH = 64  # answers after which the queue is looked at again
NO_ANSWER = "no answer yet"


@dataclass
class _OffersToSite:
    """One site's answers, by job, and what it has yet to be asked or told."""

    answers: dict[str, r.Readiness] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)
    """The jobs that have waited for something else since the site was ready for them."""
    fetching: dict[str, asyncio.TimerHandle] = field(default_factory=dict)
    """The jobs that still wait for the site to fetch their starting model, each with the end of that wait."""
    to_ask: dict[str, None] = field(default_factory=dict)
    asking: str | None = None
    to_withdraw: set[str] = field(default_factory=set)
    trouble: str | None = None
    """Why the latest request has not been answered, if it is late or has failed."""
    has_recovered: bool = False
    """Whether a `trouble` has ended since the queue was last told. That is news for every job."""
    task: asyncio.Task[None] | None = None

    def is_due(self, job: str) -> bool:
        return job in self.to_ask or job == self.asking

    def end_fetch(self, job: str) -> None:
        if timer := self.fetching.pop(job, None):
            timer.cancel()


class Offers:
    """The offers of all open jobs to their sites. Each site is asked about one job at a time, in the queue's order."""

    def __init__(self, connections: Connections, tasks: TaskOwner, bundle_size: Callable[[str], int]) -> None:
        self._connections = connections
        self._tasks = tasks
        self._bundle_size = bundle_size
        self._jobs: dict[str, tuple[StoredJob, Sequence[str]]] = {}  # each with the sites that it is offered to
        self._sites: defaultdict[str, _OffersToSite] = defaultdict(_OffersToSite)
        self._answered = asyncio.Event()
        self.on_answers: Callable[[Collection[str] | None], None] = lambda jobs: None
        """Called with the jobs about which a site has answered, or with None if the news may concern any job."""

    def add(self, job: StoredJob, sites: Sequence[str]) -> None:
        job_id = job.order.job
        self._jobs[job_id] = (job, sites)
        for site in sites:
            self._sites[site].answers.pop(job_id, None)
            self._sites[site].to_ask[job_id] = None

    def remove(self, job: str, *, was_deployed: bool) -> None:
        """Forget a job that has ended, and have the sites at which it may still be waiting forget it too."""
        for site in self._sites_of(job):
            offers = self._sites[site]
            answer = offers.answers.pop(job, None)
            offers.outdated.discard(job)
            offers.to_ask.pop(job, None)
            offers.end_fetch(job)
            if not was_deployed or answer is None or answer.state != "ready":
                offers.to_withdraw.add(job)
        self._jobs.pop(job, None)

    def site_connected(self, site: str, waiting_there: Iterable[str]) -> None:
        """Start afresh with a site, whose daemon may be a new one."""
        offers = self._sites[site]
        if offers.task is not None:
            offers.task.cancel()
        offers.task = None
        offers.asking = None
        offers.trouble = None
        offers.to_withdraw = {job for job in waiting_there if site not in self._sites_of(job)}
        self.reconsider(site, None)
        for job, (stored, sites) in self._jobs.items():  # the sites that wait for a starting model then ask for it
            if stored.order.start_from and site in stored.order.start_from.holders:
                for other in sites:
                    self.reconsider(other, [job])

    def reconsider(self, site: str, jobs: Iterable[str] | None) -> None:
        """Ask the site again about these jobs, or with None about all. One that it is running needs no asking."""
        offers = self._sites[site]
        for job in self._jobs if jobs is None else jobs:
            if site in self._sites_of(job):
                is_queued = self._jobs[job][0].record.status == Status.SUBMITTED
                if is_queued or offers.answers.get(job) != r.Readiness("ready"):
                    offers.to_ask[job] = None

    def obstacle(self, job: str, site: str) -> str | None:
        """Why the site is not ready for the job. One that is being asked counts as ready until it says otherwise."""
        offers = self._sites[site]
        if (answer := offers.answers.get(job)) is not None and answer.state != "ready":
            return answer.reason or answer.state
        return offers.trouble if offers.is_due(job) else None

    def ready_sites(self, job: str) -> tuple[str, ...]:
        return tuple(site for site in self._sites_of(job) if self.obstacle(job, site) is None)

    def unconfirmed(self, job: str) -> list[str]:
        """The sites whose answer a job that could start now must wait for."""
        return [site for site in self._sites_of(job) if self._is_awaited(job, site) and not self.obstacle(job, site)]

    def fetching(self, job: str) -> dict[str, str]:
        """The sites that are fetching the job's starting model, with their words for that.

        A tolerant job waits for them, or it would leave all but the model's holders out of its first rounds.
        """
        sites = (site for site in self._sites_of(job) if job in self._sites[site].fetching and self._is_connected(site))
        return {site: self.obstacle(job, site) or NO_ANSWER for site in sites}

    def confirm(self, job: str) -> None:
        """Ask again where the answer is from before the job's wait, since a policy can change unannounced."""
        for site in self._sites_of(job):
            offers = self._sites[site]
            if job in offers.outdated:
                offers.outdated.remove(job)
                offers.to_ask[job] = None

    def outdate(self, job: str) -> None:
        """Take note that the job has to wait, so that it does not start on the answers that it has now."""
        for site in self._sites_of(job):
            if self.obstacle(job, site) is None:
                self._sites[site].outdated.add(job)

    def refusal(self, job: StoredJob) -> Failure | None:
        """Why a queued job ends, if the sites' answers end it.

        A refusal by policy ends a job that has not begun. Otherwise the job goes on if enough sites are left.
        """
        order = job.order
        answers = {site: self._sites[site].answers.get(order.job) for site in self._sites_of(order.job)}
        against = {
            site: answer for site, answer in answers.items() if answer and answer.state in ("refused", "rejected")
        }
        for site, answer in reversed(against.items()):
            if len(order.sites) - len(against) < job.quorum or (answer.state == "refused" and not job.ledger.view):
                is_aborted = job.ledger.is_waiting and answer.state == "rejected"  # as if it were still running
                return Failure(Status.ABORTED if is_aborted else Status.CAN_NOT_SCHEDULE, answer.reason, site)
        return None

    def send(self) -> None:
        """Start to ask and tell each connected site whatever it is due."""
        for site, offers in self._sites.items():
            if (offers.to_ask or offers.to_withdraw) and offers.task is None and self._is_connected(site):
                offers.task = self._tasks.create_task(self._catch_up(site, offers))

    async def first_answers(self, job: str, seconds: float) -> None:
        """Return when the connected sites have answered and have the job's files, or after `seconds`."""

        def is_pending(site: str) -> bool:
            answer = self._sites[site].answers.get(job)
            fetching = answer is not None and answer.state == "fetching" and self._is_connected(site)
            return fetching or self._is_awaited(job, site)

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(map(is_pending, self._sites_of(job))):
                    await self._answered.wait()

    def _sites_of(self, job: str) -> Sequence[str]:
        return self._jobs[job][1] if job in self._jobs else ()

    def _is_connected(self, site: str) -> bool:
        return self._connections.state(site) == "connected"

    def _is_awaited(self, job: str, site: str) -> bool:
        offers = self._sites[site]
        return offers.is_due(job) and offers.trouble is None and self._is_connected(site)

    async def _catch_up(self, site: str, offers: _OffersToSite) -> None:
        while (offers.to_ask or offers.to_withdraw) and self._is_connected(site):
            batch = list(islice(offers.to_ask, BATCH))
            try:
                await self._send_batch(site, offers, batch)
            except Error as error:
                self._give_up_waiting(offers, str(error)[: r.MAX_REASON].rstrip(".") or NO_ANSWER)
                await asyncio.sleep(RETRY)
            else:
                self._note_answers(None if offers.has_recovered else batch)
                offers.has_recovered = False
        offers.task = None

    async def _send_batch(self, site: str, offers: _OffersToSite, batch: Sequence[str]) -> None:
        while offers.to_withdraw:
            job = next(iter(offers.to_withdraw))
            await self._ask(site, offers, r.Withdraw(job))
            offers.to_withdraw.discard(job)
        for job in batch:
            if job in offers.to_ask and job not in offers.to_withdraw:
                await self._offer(site, offers, self._jobs[job][0])

    async def _offer(self, site: str, offers: _OffersToSite, job: StoredJob) -> None:
        order = job.order
        del offers.to_ask[order.job]  # before the answer, since the site may ask for another offer meanwhile
        offers.asking = order.job
        offer = r.Offer(order.job, job.record.signed, self._bundle_size(order.bundle))
        try:
            answer: r.Readiness = await self._ask(site, offers, offer)
        except Error:
            offers.asking = None
            self.reconsider(site, [order.job])
            raise
        offers.asking = None
        if order.job in self._jobs and self._jobs[order.job][0].order is order:  # it has neither ended nor been resumed
            if order.start_from is not None:
                self._time_fetch(offers, order.job, answer)
            offers.answers[order.job] = answer
            offers.outdated.discard(order.job)

    def _time_fetch(self, offers: _OffersToSite, job: str, answer: r.Readiness) -> None:
        def give_up() -> None:
            offers.end_fetch(job)
            self._note_answers([job])

        if answer.state != "fetching":
            offers.end_fetch(job)
        elif job not in offers.answers or offers.answers[job].state != "fetching":
            offers.fetching[job] = asyncio.get_running_loop().call_later(FETCH_PATIENCE, give_up)

    async def _ask(self, site: str, offers: _OffersToSite, request: r.Offer | r.Withdraw) -> r.Readiness:
        timer = asyncio.get_running_loop().call_later(PATIENCE, self._give_up_waiting, offers, NO_ANSWER)
        try:
            async with asyncio.timeout(GIVEN_UP):
                answer: r.Readiness = await self._connections.ask(site, request)
        except TimeoutError:
            raise Unreachable(NO_ANSWER) from None
        finally:
            timer.cancel()
        offers.has_recovered |= offers.trouble is not None
        offers.trouble = None
        return answer

    def _give_up_waiting(self, offers: _OffersToSite, trouble: str) -> None:
        offers.trouble = trouble
        self._note_answers(None)

    def _note_answers(self, jobs: Collection[str] | None) -> None:
        self.on_answers(jobs)
        self._answered.set()
        self._answered = asyncio.Event()
