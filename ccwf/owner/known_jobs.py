"""The jobs that a site knows of: those that wait, those that have run, and those that its owner has decided on."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ..codec import decode
from ..errors import ConfigError, JobNotFound, NotAuthorized
from ..job.links import is_probe
from ..kit.settings import SiteSettings
from ..protocol.order import Order
from ..site.approval.approvals import Approvals
from ..site.approval.decisions import Decision, ReviewedJob
from ..site.approval.ruling import Ruling, require_no_code
from ..site.approval.signals import is_running
from ..site.approval.terms import terms_of
from ..site.authorization import authorize_order, require_data
from ..site.budget.account import Account
from ..site.job_records import RECORD, SiteJobRecord, SiteJobRecords
from ..trust.certificates import Signed, Signer, holder_of


class JobState(StrEnum):
    """Where a job stands at this site, in the words that its owner sees."""

    WAITING = "waits for approval"
    QUEUED = "queued"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"
    REJECTED = "rejected"
    ABORTED = "aborted"
    REFUSED = "refused"
    WITHDRAWN = "withdrawn"


@dataclass(frozen=True, kw_only=True)
class KnownJob:
    """All that a site's files say of one job."""

    signed: Signed
    order: Order
    """For the latest attempt."""
    submitter: Signer
    time: float
    """When it first came to this site."""
    directory: Path
    record: SiteJobRecord | None
    """None unless the site has accepted it."""
    decisions: tuple[Decision, ...]
    is_offered: bool
    """Whether the server wants it to start here."""

    @property
    def id(self) -> str:
        return self.order.job

    @property
    def as_reviewed(self) -> ReviewedJob:
        return ReviewedJob(order=self.signed, submitter=self.submitter, time=self.time)

    def terms(self, settings: SiteSettings) -> str:
        return terms_of(self.order, self.submitter, settings.data_for(self.order.name))


class KnownJobs:
    """The jobs in one site's state folder. Each method reads the disk, since the daemon may be changing it."""

    def __init__(self, state: Path) -> None:
        self._folder = state / "jobs"
        self._records = SiteJobRecords(self._folder.joinpath)
        self.approvals = Approvals(state, self._records)
        self.account = Account(state, self._records)

    def ids(self) -> list[str]:
        accepted = self._records.ids_in(self._folder.parent)
        return sorted({*self.approvals.waiting.ids(), *accepted, *self.approvals.decisions.ids()})

    def whole_id(self, beginning: str) -> str:
        found = [job for job in self.ids() if beginning and job.startswith(beginning.lower())]
        if len(found) > 1:
            raise JobNotFound(
                f"{beginning!r} is the beginning of several jobs' ids: {', '.join(found[:5])}. Give more of the id."
            )
        if not found:
            raise JobNotFound(
                f"this site knows no job whose id begins with {beginning!r}. "
                "A job comes here only while the site's daemon is connected; list_jobs shows those that have."
            )
        return found[0]

    def find(self, beginning: str) -> KnownJob:
        if (job := self.get(self.whole_id(beginning))) is None:
            raise JobNotFound(f"job {beginning} has just been withdrawn.")
        return job

    def get(self, job: str) -> KnownJob | None:
        waiting = self.approvals.waiting.get(job)  # before the record, into which the daemon may be turning it
        record = self._records.get(job)
        reviewed = self.approvals.decisions.reviewed(job)
        sources = [source for source in (waiting, record, reviewed) if source is not None]
        if not sources:
            return None
        latest = max(sources, key=lambda source: decode(source.order.statement, Order).attempt)
        directory = self._records.directory_of(job)
        times = [source.time for source in sources if source.time is not None]
        return KnownJob(
            signed=latest.order,
            order=decode(latest.order.statement, Order),
            submitter=latest.submitter,
            time=min(times) if times else (directory / RECORD).stat().st_mtime,
            directory=directory,
            record=record,
            decisions=reviewed.decisions if reviewed else (),
            is_offered=waiting is not None,
        )

    def read(self, ids: Iterable[str], complain: Callable[[str], None]) -> list[KnownJob]:
        """These jobs, oldest first. One whose files are damaged is left out, and `complain` is told."""
        found = []
        for job in ids:
            try:
                found.append(self.get(job))
            except ConfigError as error:
                complain(f"warning: {error}")
        return sorted((job for job in found if job is not None), key=lambda job: job.time)

    def running(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*") if is_running(path))

    def ran_without_noise(self) -> list[KnownJob]:
        """The jobs that the site has accepted, and that its privacy budget does not cover."""
        accepted = self.read(self._records.ids_in(self._folder.parent), lambda complaint: None)
        return [job for job in accepted if not job.order.privacy and not is_probe(job.order)]

    def require_allowed(self, job: KnownJob, settings: SiteSettings) -> None:
        """Raise NotAuthorized if the policy refuses the job, whatever the owner decides on it."""
        authorize_order(settings.policy, job.order, holder_of(job.signed.certificate), job.submitter)
        require_data(settings, job.order)
        if settings.policy.privacy is not None and job.order.privacy:
            with suppress(ConfigError):  # a damaged account is for `show_budget` and `check` to name
                self.account.read().require_room(job.order, settings.policy.privacy)
        if settings.policy.code == "builtin" and (contents := self.approvals.contents(job.order)):
            require_no_code(contents)

    def state_of(self, job: KnownJob, settings: SiteSettings) -> JobState:
        if is_running(job.directory):
            return JobState.RUNNING
        if job.decisions and job.decisions[-1].stops(job.order):
            return JobState(job.decisions[-1].kind)
        if job.is_offered:
            try:
                self.require_allowed(job, settings)
                ruling = self.approvals.ruling(job.order, job.submitter, settings)
            except NotAuthorized:
                return JobState.REFUSED
            return JobState.WAITING if ruling is Ruling.NEEDS_APPROVAL else JobState.QUEUED
        if job.record is None:
            return JobState.WITHDRAWN
        return JobState.FINISHED if job.record.finished else JobState.INTERRUPTED
