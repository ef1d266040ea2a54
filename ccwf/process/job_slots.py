"""The limit on how many job processes a site runs at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..job.links import is_probe
from ..logs import log
from ..protocol.order import Order


class JobSlots:
    """A site's `max_jobs` slots for job processes, and one more so that a check of links waits for no job."""

    def __init__(self, site: str, max_jobs: int) -> None:
        self.max_jobs = max_jobs
        self.running: set[str] = set()
        """The ids of the jobs that hold a slot."""
        self._site = site
        self._job_slots = asyncio.Semaphore(max_jobs)
        self._probe_slot = asyncio.Semaphore()

    @asynccontextmanager
    async def hold(self, order: Order) -> AsyncIterator[None]:
        """Wait until a slot is free, and hold it for the job."""
        async with self._probe_slot if is_probe(order) else self._job_slots:
            log.info("%s runs job %s (%s)", self._site, order.job, order.name, site=self._site, job=order.job)
            self.running.add(order.job)
            try:
                yield
            finally:
                self.running.remove(order.job)
                log.info("%s has stopped job %s", self._site, order.job, site=self._site, job=order.job)
