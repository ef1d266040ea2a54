"""What a site's daemon knows of its jobs' progress, from the server's messages."""

import time

from ..job.links import is_probe
from ..protocol.job_progress import FAILED, FAILURE_SHOWN, MAX_SHOWN, JobProgress
from ..protocol.messages import Close, Configure, Down, End, Recorded, View
from ..protocol.order import Order


class SiteProgress:
    """The jobs that are deployed at a site, and those that have lately failed. A restart forgets the failed ones."""

    def __init__(self) -> None:
        self._running: dict[str, JobProgress] = {}
        self._failed: dict[str, tuple[float, JobProgress]] = {}  # with the time of the failure, the oldest first

    def begin(self, order: Order) -> None:
        """Follow a job that the site has accepted. If only its process is started anew, its clock goes on."""
        if not is_probe(order):
            self.forget(order.job)
            self._running.setdefault(order.job, JobProgress(order.job, order.name, "running"))

    def follow(self, job: str, message: Down) -> None:
        if (progress := self._running.get(job)) is None:
            return
        match message:
            case Configure():
                progress.round = None
                progress.committed = progress.committed or time.time()
            case End():  # the next workflow may go without this site, which then hears of no commits
                progress.committed = None
            case View(checkpoint=checkpoint) if checkpoint is not None and checkpoint.round != progress.round:
                if progress.round is not None:  # a commit that ends a view is announced by the next one alone
                    progress.committed = time.time()
                progress.round = checkpoint.round
            case Recorded(round=round):
                progress.round = round
                progress.committed = time.time()
            case Close(status):
                del self._running[job]
                if status in FAILED:
                    self._failed[job] = (time.time(), JobProgress(job, progress.name, "failed", progress.round))
                    if len(self._failed) > MAX_SHOWN:
                        del self._failed[next(iter(self._failed))]

    def forget(self, job: str) -> None:
        """Stop reporting a failure, since the job is resumed or deleted."""
        self._failed.pop(job, None)

    def jobs(self) -> list[JobProgress]:
        failed = [progress for when, progress in self._failed.values() if when > time.time() - FAILURE_SHOWN]
        return [*self._running.values(), *failed]
