"""When a daemon's finished jobs expire, by its setting `keep_days`. `expired_files` says what then goes."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from ..errors import Error
from ..logs import log

DAY = 86400


class EndedJobs(Protocol):
    """A daemon's jobs, as far as their expiry goes."""

    def ids(self) -> Iterable[str]:
        """All that may have ended."""

    def end_time(self, job: str) -> float | None:
        """When the job ended, as Unix time. None if it has not, was resumed or is gone."""

    async def expire(self, job: str) -> None:
        """Remove the job's files. Before its first wait, this must make sure that the job is not resumed."""


class Expiry:
    """The task that removes each finished job's files on time. It sleeps until the next expiry, or until `wake`."""

    def __init__(self, jobs: EndedJobs, keep_days: Callable[[], float | None]) -> None:
        self._jobs = jobs
        self._keep_days = keep_days
        self._end_times: dict[str, float] = {}
        self._unread: set[str] | None = None  # the jobs whose end is to be looked up. None stands for all.
        self._woken = asyncio.Event()

    @property
    def is_on(self) -> bool:
        """Whether `keep_days` is set."""
        try:
            return self._keep_days() is not None
        except Error:  # which `run` logs
            return False

    def note_end(self, job: str) -> None:
        if self._unread is not None:
            self._unread.add(job)
        self.wake()

    def wake(self) -> None:
        """Have `keep_days` read again."""
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            try:
                delay = await self._expire_due()
            except Error as error:
                log.error("keep_days cannot be applied: %s", error)
                delay = None
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._woken.wait()

    async def _expire_due(self) -> float | None:
        """Remove what is due, and return the seconds until the next expiry, if there is one."""
        if (days := self._keep_days()) is None:
            self._unread = None
            return None
        unread = set(self._jobs.ids()) if self._unread is None else self._unread
        self._unread = set()
        latest_due = time.time() - days * DAY
        for job in sorted(unread.union(job for job, ended in self._end_times.items() if ended <= latest_due)):
            await self._look_at(job, latest_due)
            await asyncio.sleep(0)  # there may be thousands
        return min(self._end_times.values()) + days * DAY - time.time() if self._end_times else None

    async def _look_at(self, job: str, latest_due: float) -> None:
        self._end_times.pop(job, None)
        try:
            ended = self._jobs.end_time(job)
            if ended is not None and ended <= latest_due:
                await self._jobs.expire(job)
            elif ended is not None:
                self._end_times[job] = ended
        except (Error, OSError) as error:  # it is tried again when the daemon next starts
            log.error("keep_days cannot remove the files of job %s: %s", job, error, job=job)
