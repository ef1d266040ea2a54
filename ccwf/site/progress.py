"""What a site's daemon knows of its jobs' progress, from the server's messages."""

import time
from dataclasses import dataclass, replace

from ..job.links import is_probe
from ..protocol.job_progress import FAILED, FAILURE_SHOWN, MAX_SHOWN, JobProgress
from ..protocol.messages import Close, Configure, Deploy, Down, End, Pause, Recorded, View
from ..protocol.order import Order


@dataclass
class _DeployedJob:
    """A job's progress, and the site's place in its workflows."""

    progress: JobProgress
    workflow: int | None = None
    takes_part: bool = False
    """False between workflows, and in one that goes without this site, which then hears of no commits."""

    def shown(self) -> JobProgress:
        counts = self.takes_part or self.progress.state == "waiting"
        return self.progress if counts else replace(self.progress, committed=None)


class SiteProgress:
    """The jobs that are deployed at a site, and those that have lately failed. A restart forgets the failed ones."""

    def __init__(self) -> None:
        self._deployed: dict[str, _DeployedJob] = {}
        self._failed: dict[str, tuple[float, JobProgress]] = {}  # with the time of the failure, the oldest first

    def begin(self, order: Order) -> None:
        """Follow a job that the site has accepted. If only its process is started anew, its clock goes on."""
        if not is_probe(order):
            self.forget(order.job)
            self._deployed.setdefault(order.job, _DeployedJob(JobProgress(order.job, order.name, "running")))

    def follow(self, job: str, message: Down) -> None:
        if (deployed := self._deployed.get(job)) is None:
            return
        progress = deployed.progress
        match message:
            case Deploy():
                progress.state = "running"
            case Pause():
                progress.state = "waiting"
            case Configure(plan=plan):
                deployed.takes_part = True
                if plan.index != deployed.workflow:
                    deployed.workflow = plan.index
                    progress.round = None
                    progress.committed = time.time()
            case End():
                deployed.takes_part = False
            case View(checkpoint=checkpoint) if checkpoint is not None and checkpoint.round != progress.round:
                progress.round = checkpoint.round  # a commit that ends a view is announced by the next view alone
                progress.committed = time.time()
            case Recorded(round=round):
                progress.round = round
                progress.committed = time.time()
            case Close(status):
                del self._deployed[job]
                if status in FAILED:
                    self._failed[job] = (time.time(), replace(progress, state="failed", committed=None))
                    if len(self._failed) > MAX_SHOWN:
                        del self._failed[next(iter(self._failed))]

    def forget(self, job: str) -> None:
        """Stop reporting a failure, since the job is resumed or deleted."""
        self._failed.pop(job, None)

    def jobs(self) -> list[JobProgress]:
        failed = [progress for when, progress in self._failed.values() if when > time.time() - FAILURE_SHOWN]
        return [*(deployed.shown() for deployed in self._deployed.values()), *failed]
