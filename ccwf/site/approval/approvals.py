"""A site's decisions, waiting jobs and bundles together, as the daemon and the owner's console both consult them."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...codec import decode
from ...errors import NotAuthorized
from ...job.files.stored_bundles import repacked
from ...kit.settings import SiteSettings
from ...protocol.order import Order
from ...trust.certificates import Signer
from ..job_records import BUNDLE, FIRST_RELEASE, SiteJobRecords
from .contents import Contents, contents_of
from .decisions import Decisions
from .failed_sums import FailedSum, FailedSums
from .ruling import Case, Ruling, rule_on
from .terms import terms_of
from .waiting_jobs import WaitingJobs


class Approvals:
    """What a site knows of its owner's will. It gathers the `Case` of a job from the disk, and has it ruled on."""

    def __init__(self, state: Path, records: SiteJobRecords, *, simulated: bool = False) -> None:
        self.decisions = Decisions(state)
        self.waiting = WaitingJobs(state)
        self.failed_sums = FailedSums(state)
        self.simulated = simulated
        """Whether the site is part of a simulation, and so approves everything."""
        self._records = records
        self._contents: dict[str, Contents] = {}  # of the latest few jobs, since a bundle may be large

    def ruling(self, order: Order, submitter: Signer, settings: SiteSettings) -> Ruling:
        """Whether the job may run, as things are now. Raises NotAuthorized if it is refused."""
        if self.simulated:
            return Ruling.APPROVED
        self._require_same_job(order)
        terms = terms_of(order, submitter, settings.data_for(order.name))
        case = Case(
            order=order,
            terms=terms,
            code=settings.policy.code,
            confines=settings.confines,
            on_job=self.decisions.on_job(order.job),
            on_terms=self.decisions.on_terms(terms),
            accepted_by_first_release=self._is_from_first_release(order.job),
            has_outside_start=order.start_from is not None and not self._records.knows(order.start_from.job),
            follows_failed_sum=self.failure_that_holds(order, settings) is not None,
            contents=partial(self.contents, order),
        )
        return rule_on(case)

    def failure_that_holds(self, order: Order, settings: SiteSettings) -> FailedSum | None:
        """The failed private sum for which the job has to wait, if any. An attempt that has been accepted goes on."""
        if settings.policy.privacy is None or not order.privacy or (failure := self.failed_sums.latest()) is None:
            return None
        if self._records.knows(order.job) and self._records.order_of(order.job).attempt == order.attempt:
            return None
        return None if self.decisions.has_approval_since(failure.time) else failure

    def bundle(self, order: Order) -> bytes | None:
        """The job's files, from any copy at this site that has the hash which the submitter signed."""
        directory = self._records.directory_of(order.job)
        copies = (directory / BUNDLE, self.waiting.bundle_path(order.bundle), self.decisions.bundle_path(order.name))
        for path in copies:
            with suppress(OSError):
                data = path.read_bytes()
                if hashlib.sha256(data).hexdigest() == order.bundle:
                    return data
        if self._is_from_first_release(order.job):  # which kept a job's files only unpacked
            return repacked(directory / "code", order.bundle)
        return None

    def contents(self, order: Order) -> Contents | None:
        """What the job brings, or None if its files are not here."""
        key = repr((order.bundle, order.overrides))
        if key not in self._contents:
            if (bundle := self.bundle(order)) is None:
                return None
            if len(self._contents) >= 16:
                self._contents.clear()
            self._contents[key] = contents_of(bundle, order.overrides)
        return self._contents[key]

    def _is_from_first_release(self, job: str) -> bool:
        record = self._records.get(job)
        return record is not None and record.release == FIRST_RELEASE

    def _require_same_job(self, order: Order) -> None:
        """Refuse an order under the id of another that the owner may have read. Only random ids make that possible."""
        for known in (self.decisions.reviewed(order.job), self.waiting.get_or_discard(order.job)):
            if known is not None and not decode(known.order.statement, Order).same_job(order):
                raise NotAuthorized("this id was used for other code or settings")
