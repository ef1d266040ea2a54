"""A site's `keep_days`. It goes by the site's own records and needs no server, but spares the jobs that one offers."""

import asyncio
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from ..disk import remove_tree
from ..errors import Error
from ..job.files.stored_bundles import BundleChecker
from ..logs import log
from ..protocol.events import Status
from ..protocol.order import Order
from ..storage.expired_files import has_expired, mark_expired, remove_expired
from ..storage.recovery_files import delete
from ..tensors.origin import Origin
from .approval.approvals import Approvals
from .job_records import BUNDLE, RECORD, RUNNING, SiteJobRecords


class EndedSiteJobs:
    """A site's `EndedJobs`. `running` has the ids of the jobs whose process is still there."""

    def __init__(
        self, site: str, state: Path, records: SiteJobRecords, approvals: Approvals, running: Container[str]
    ) -> None:
        self._site = site
        self._state = state
        self._records = records
        self._approvals = approvals
        self._running = running
        self._offered: set[str] = set()  # the known jobs that the server has open, as when a resume waits for room

    def note_offer(self, job: str) -> None:
        """Keep the job's files until the server withdraws it or it ends."""
        if self._records.knows(job):
            self._offered.add(job)

    def note_finish(self, job: str) -> None:
        self._offered.discard(job)

    def ids(self) -> list[str]:
        return self._records.ids_in(self._state)

    def end_time(self, job: str) -> float | None:
        record = self._records.get(job)
        if record is None or not (record.finished or record.ended):
            return None
        if job in self._running or job in self._offered or self._approvals.waiting.has(job):
            return time.time()  # it is still stopping, or a resume waits
        if record.ended is None:  # 0.1.0 stored no time, and wrote the file last at the end
            return (self._records.directory_of(job) / RECORD).stat().st_mtime
        return record.ended

    def without_end(self) -> list[str]:
        """The jobs that may have ended while the site was away."""
        found = []
        for job in self.ids():
            with suppress(Error):  # `Expiry` names a damaged record
                if job in self._offered or self._lacks_end(job):
                    found.append(job)
        return found

    def note_withdrawal(self, job: str) -> None:
        """Count the job's days from now, if the site has missed its end."""
        self._offered.discard(job)
        try:
            if job not in self._running and self._lacks_end(job):
                self._records.put(job, structs.replace(self._records.require(job), ended=time.time()))
        except Error as error:
            log.error("%s", error, job=job)

    async def expire(self, job: str) -> None:
        order = self._records.order_of(job)
        directory = self._records.directory_of(job)
        is_first_time = not has_expired(directory)
        mark_expired(directory)
        completed = self._records.require(job).outcome == Status.COMPLETED
        await asyncio.to_thread(self._remove_files, order, directory, completed)
        if is_first_time:
            log.info("the code, checkpoints and log of job %s were removed, after keep_days", job, job=job)

    def _lacks_end(self, job: str) -> bool:
        record = self._records.get(job)
        return record is not None and not record.finished and record.ended is None

    def _remove_files(self, order: Order, directory: Path, completed: bool) -> None:
        """It takes the job's code to write a model, so one copy of that stays while a model may be unwritten."""
        origin = Origin(order.job, bundle=order.bundle, site=self._site)
        needs_code = remove_expired(directory, origin, completed=completed)
        if not needs_code:
            delete([directory / BUNDLE])
        if not needs_code or BundleChecker().is_whole(directory / BUNDLE, order.bundle):
            remove_tree(directory / "code")
        delete([directory / RUNNING])
