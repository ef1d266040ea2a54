"""What admins see of a job: its status, and word that it has changed."""

import asyncio
from contextlib import suppress

from msgspec import structs

from ..job_store.store import StoredJob
from ..protocol.requests import JobInfo

MAX_MESSAGE = 8000  # characters of a job's error, so that one site's words cannot make a list of jobs too long to send


class JobChanges:
    """A count of each open job's changes, its tick, with which an admin's request can wait for the next change.

    Events alone would not do, since what a site is doing and what a queued job waits for are not stored as events.
    """

    def __init__(self) -> None:
        self._ticks: dict[str, int] = {}
        self._awaited: dict[str, asyncio.Event] = {}

    def tick(self, job: str) -> int:
        return self._ticks.get(job, 0)

    def note(self, job: str, *, finished: bool) -> None:
        """Count a change of the job, and wake those who wait for one."""
        if finished:
            self._ticks.pop(job, None)
        else:
            self._ticks[job] = self.tick(job) + 1
        if changed := self._awaited.pop(job, None):
            changed.set()

    async def wait(self, job: str, seconds: float) -> None:
        """Return at the job's next change, or after `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._awaited.setdefault(job, asyncio.Event()).wait()


def job_info(job: StoredJob, waiting_for: dict[str, str], delayed_by: dict[str, str]) -> JobInfo:
    order = job.order
    record = job.record
    outcome = job.ledger.outcome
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
        delayed_by=delayed_by,
        error=error and structs.replace(error, message=error.message[:MAX_MESSAGE]),
        simulated=order.simulated,
    )
