"""The limit on how many job processes a site runs at once."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ..job.links import is_probe
from ..logs import log
from ..protocol.order import Order


class JobSlots:
    """A site's `max_jobs` slots for job processes, and one more so that a check of links waits for no job.

    The process of a paused job keeps its slot, and so a script's variables, until another job needs it.
    """

    def __init__(self, site: str, max_jobs: int) -> None:
        self.max_jobs = max_jobs
        self.running: set[str] = set()
        """The ids of the jobs that hold a slot."""
        self._site = site
        self._job_slots = asyncio.Semaphore(max_jobs)
        self._probe_slot = asyncio.Semaphore()
        self._claims: set[str] = set()  # the jobs that hold or await one of the `max_jobs` slots, and are not leaving
        self._paused: dict[str, Callable[[], None]] = {}

    def pause(self, job: str, stop: Callable[[], None]) -> None:
        """Let other jobs have this one's slot. `stop` is called when one needs it, and has to end the process."""
        self._paused[job] = stop
        self._make_room()

    def unpause(self, job: str) -> None:
        self._paused.pop(job, None)

    @asynccontextmanager
    async def hold(self, order: Order) -> AsyncIterator[None]:
        """Wait until a slot is free, and hold it for the job."""
        async with self._probe_slot if is_probe(order) else self._job_slot(order.job):
            log.info("%s runs job %s (%s)", self._site, order.job, order.name, site=self._site, job=order.job)
            self.running.add(order.job)
            try:
                yield
            finally:
                self.running.remove(order.job)
                log.info("%s has stopped job %s", self._site, order.job, site=self._site, job=order.job)

    @asynccontextmanager
    async def _job_slot(self, job: str) -> AsyncIterator[None]:
        self._claims.add(job)
        try:
            self._make_room()
            async with self._job_slots:
                yield
        finally:
            self._claims.discard(job)

    def _make_room(self) -> None:
        """Stop as many paused jobs as others wait for a slot, beginning with the one that was paused first."""
        for job in [job for job in self._paused if job in self._claims]:
            if len(self._claims) > self.max_jobs:
                log.info("%s needs the place of job %s, which waits", self._site, job, site=self._site, job=job)
                self._claims.remove(job)
                self._paused.pop(job)()
