"""The order of the server's open jobs, which of them can start, and what the others wait for."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ...job_store.store import StoredJob
from ...protocol.events import Status
from ...protocol.order import Order
from .interface import Waits
from .offers import NO_ANSWER, Offers


class JobQueue:
    """The jobs that are queued or running, in their order, and the places that they have at the sites.

    A job that waits takes no place, and so bears on no other job. News of one job therefore costs a look at that job
    and at the few that have places. The whole queue is gone through only when the places have changed.

    `waits` is like `Sites.waits`. `start` is called with each job whose turn has come, and `on_news` with each that now
    waits for something else.
    """

    def __init__(
        self,
        waits: Callable[[Sequence[Order], Sequence[Order]], Waits],
        offers: Offers,
        *,
        start: Callable[[StoredJob], None],
        on_news: Callable[[StoredJob], None],
    ) -> None:
        self._waits_beside = waits
        self._offers = offers
        self._start = start
        self._on_news = on_news
        self._jobs: dict[str, StoredJob] = {}
        self.jobs: Mapping[str, StoredJob] = self._jobs
        """By id, in the order of the queue."""
        self._turns: dict[str, int] = {}
        self._turn_numbers = itertools.count()
        # The sites at which each job runs, or will run as soon as they have answered.
        self._places: dict[str, tuple[str, ...]] = {}
        self._has_freed_places = False
        self._waited_for: Waits = {}  # as the queued jobs' followers last heard

    def add(self, job: StoredJob, daemons: Sequence[str]) -> None:
        job_id = job.order.job
        self._jobs[job_id] = job
        self._turns[job_id] = next(self._turn_numbers)
        self._offers.add(job, daemons)
        if job.record.status != Status.SUBMITTED:
            self._places[job_id] = self._offers.ready_sites(job_id)

    def remove(self, job_id: str, *, was_deployed: bool) -> None:
        del self._jobs[job_id]
        del self._turns[job_id]
        self._waited_for.pop(job_id, None)
        self._has_freed_places |= self._places.pop(job_id, None) is not None
        self._offers.remove(job_id, was_deployed=was_deployed)

    def queued(self, among: Iterable[str] | None = None) -> list[StoredJob]:
        """The jobs that have yet to start or to go on, in order. `among` limits them to those with these ids."""
        ids = self.jobs if among is None else sorted(self.jobs.keys() & set(among), key=self._turns.__getitem__)
        return [self.jobs[job_id] for job_id in ids if _is_queued(self.jobs[job_id])]

    def waiting_for(self, job_ids: Collection[str]) -> Waits:
        """What each of these jobs waits for now, if it is queued."""
        return {job_id: reasons or self._while_asking(job_id) for job_id, reasons in self._waits(job_ids).items()}

    def review(self, changed: Collection[str] | None) -> None:
        """Start what can start, after news of the jobs with these ids. None stands for news that may concern any."""
        waits = self._waits(changed)
        places = self._places_after(waits)
        if changed is not None and (places != self._places or self._has_freed_places):
            waits = self._waits(None)
            places = self._places_after(waits)
        self._places = places
        self._has_freed_places = False
        for job_id, reasons in waits.items():
            self._act_on(self.jobs[job_id], reasons)
        self._offers.send()

    def _waits(self, among: Collection[str] | None) -> Waits:
        queue = self.queued(None if among is None else [*among, *self._places])
        return self._waits_beside(
            [job.order_to_schedule() for job in queue], [self.jobs[job].order for job in self._running()]
        )

    def _running(self) -> list[str]:
        return [job_id for job_id in self._places if self.jobs[job_id].record.status != Status.SUBMITTED]

    def _places_after(self, waits: Waits) -> dict[str, tuple[str, ...]]:
        starting = [job_id for job_id, reasons in waits.items() if not reasons]
        return {job_id: self._offers.ready_sites(job_id) for job_id in (*self._running(), *starting)}

    def _act_on(self, job: StoredJob, reasons: dict[str, str]) -> None:
        job_id = job.order.job
        if reasons:
            self._offers.outdate(job_id)
        else:
            self._offers.confirm(job_id)
        waited_for = reasons or self._while_asking(job_id)
        is_news = waited_for != self._waited_for.pop(job_id, None)
        if waited_for:
            self._waited_for[job_id] = waited_for
        else:
            self._start(job)
        if is_news:
            self._on_news(job)

    def _while_asking(self, job_id: str) -> dict[str, str]:
        """What a job is said to wait for when it has its places, and lacks only the sites' answers, if it does.

        They mostly come within milliseconds, so its followers are spared the news.
        """
        if fetching := self._offers.fetching(job_id):
            return fetching
        unconfirmed = self._offers.unconfirmed(job_id)
        return (self._waited_for.get(job_id) or dict.fromkeys(unconfirmed, NO_ANSWER)) if unconfirmed else {}


def _is_queued(job: StoredJob) -> bool:
    """A job that ends while it waits for sites is still SUBMITTED until its processes have stopped."""
    return job.record.status == Status.SUBMITTED and job.ledger.outcome is None
