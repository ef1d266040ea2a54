"""Deciding whether a job may run at this site."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

from msgspec import structs

from ..codec import decode
from ..config.names import label_fault, site_faults
from ..errors import ConfigError, Error, NotAuthorized, is_disk_fault
from ..job.files.folder import MAX_BYTES
from ..job.signed import Confirmation, read_order
from ..kit.files import write
from ..kit.settings import SiteSettings
from ..logs import log
from ..process.attend import to_the_end
from ..process.fork_server import ForkServer
from ..process.job_slots import JobSlots
from ..process.launch import Launcher
from ..process.pipe import SiteSetup
from ..protocol.events import Status
from ..protocol.messages import View
from ..protocol.order import Order
from ..protocol.policy import rules_for
from ..protocol.requests import MAX_REASON, Readiness
from ..sandbox.settings import ExecutorSettings
from ..storage.expired_files import require_not_expired
from ..trust.certificates import Identity, Signed, holder_of
from ..trust.credentials import Credential, make_credential
from ..version import __version__
from .approval.approvals import Approvals
from .approval.held_job import AdmittedJob, HeldJob, refusal
from .approval.intake import NOT_AS_SIGNED, Intake
from .approval.ruling import Ruling, StoppedByOwner, require_not_stopped
from .approval.terms import fixed_overrides
from .authorization import authorize_order, faults_kept_at, require_data
from .budget.keeper import BudgetKeeper
from .conclusion import FINISHED_HERE, after_view
from .job_records import BUNDLE, SiteJobRecord, SiteJobRecords
from .job_room import JobRoom


@dataclass(frozen=True)
class _Assessment:
    """What a site has found out about an order that it does not refuse."""

    order: Order
    record: SiteJobRecord
    """To be stored if the job is accepted."""
    settings: SiteSettings
    ruling: Ruling
    readiness: Readiness


class Admission:
    """The site's own check of each order and view that it is sent, since it does not trust the server.

    It covers an order's signature, the admin's role, the site's policy and privacy budget, its owner's decisions and
    its own records of earlier attempts. `settings` is called anew for every job, so that a change needs no restart.
    """

    def __init__(
        self,
        identity: Identity,
        *,
        settings: Callable[[], SiteSettings],
        setup: SiteSetup,
        records: SiteJobRecords,
        approvals: Approvals,
        intake: Intake,
        read_bundle: Callable[[str, int], Awaitable[bytes]],
        environment: Mapping[str, str],
        for_executor: Callable[[SiteSettings], ExecutorSettings],
        fork_server: ForkServer | None = None,
        room: JobRoom | None = None,
        budget: BudgetKeeper | None = None,
    ) -> None:
        self._identity = identity
        self._site = identity.name
        self._root = identity.trusted_root
        self._settings = settings
        self._setup = setup
        self._records = records
        self._approvals = approvals
        self._intake = intake
        self._held: set[str] = set()  # the jobs that have been deployed here, and not admitted
        self._read_bundle = read_bundle
        self._environment = environment
        self._for_executor = for_executor
        self._fork_server = fork_server
        self._room = room  # a simulation has none
        self._budget = budget  # likewise: `check_plans` holds its one job to the budget
        self.on_finished: Callable[[str], None] = lambda job: None
        self.slots = JobSlots(identity.name, settings().max_jobs)

    def consider(self, job: str, signed: Signed) -> Readiness:
        """Answer the server's offer of a job. One that may run, now or after approval, is kept for the owner to see."""
        try:
            with self._logging_refusal(job):
                try:
                    return self._assess(job, signed).readiness
                except ConfigError as error:
                    if self._room is not None and is_disk_fault(error):
                        return self._room.after_failed_write()
                    if not self._approvals.waiting.has(job):
                        raise
                    log.error("%s", error)  # a slip in the settings must not end the jobs that have waited
                    return Readiness("waiting", "it cannot use its settings or its records")
        except Error as error:
            self._intake.drop(job)
            state: Literal["rejected", "refused"] = "rejected" if isinstance(error, StoppedByOwner) else "refused"
            return Readiness(state, refusal(error).reason[:MAX_REASON])

    def accept(self, job: str, signed: Signed) -> AdmittedJob | HeldJob:
        """Return what runs the job, at once or when it may. Raises an Error that names the rule if it is refused."""
        credential = make_credential(self._identity, job, self._site)
        admit = partial(self._admit, job, signed, credential)
        self._held.add(job)
        if isinstance(admitted := admit(()), AdmittedJob):
            return admitted
        return HeldJob(site=self._site, card=credential.card, admit=admit, changed=self._intake.changed)

    def authorize_loading(self, job: str) -> Ruling:
        """Raise NotAuthorized unless the code of a job that has run here may still be loaded, as to write a model."""
        settings = self._settings()
        record = self._records.require(job)
        order = self._records.order_of(job)
        try:
            authorize_order(settings.policy, order, holder_of(record.order.certificate), record.submitter)
            if not (ruling := self._approvals.ruling(order, record.submitter, settings)).may_run:
                raise NotAuthorized("its owner's approval is needed")
        except NotAuthorized as error:
            raise NotAuthorized(f"{self._site} refused to load the job: {error}.") from None
        return ruling

    def require_not_stopped(self, job: str, signed: Signed) -> None:
        """Raise an Error if the owner has rejected or aborted this attempt at the job."""
        with self._logging_refusal(job):
            require_not_stopped(decode(signed.statement, Order), self._approvals.decisions.on_job(job))

    def enter(self, job: str, view: View) -> None:
        """Record that the job enters a view. Raises an Error if that would run a finished workflow again."""
        if job in self._held:
            return  # `_admit` is given the view
        with self._logging_refusal(job):
            if (record := self._records.get(job)) is None:
                raise Error("the site's record of it was removed while it ran")
            if (concluded := after_view(record.concluded, view)) != record.concluded:
                self._records.put(job, structs.replace(record, concluded=concluded))

    def finish(self, job: str, order: Signed, status: Status | None = None) -> None:
        """Record that this attempt at the job is over, so that its order is never accepted again."""
        self._held.discard(job)
        self._release_budget(job)
        try:
            if (record := self._records.get(job)) and record.order == order:
                if not record.finished or (status and not record.outcome):
                    words = f"is {status}" if status else "is over here"
                    self._log_job(record, "job_ended", words, status=status and str(status))
                ended = record.ended if record.finished else time.time()
                record = structs.replace(record, finished=True, outcome=status or record.outcome, ended=ended)
                self._records.put(job, record)
                self.on_finished(job)
        except Error as error:
            log.error("%s", error, job=job)

    def confirm(self, job: str) -> Signed:
        """Sign a statement, for an admin, of which order this site has accepted under that id."""
        record = self._records.require(job, self._site)
        return self._identity.sign(Confirmation(decode(record.order.statement, Order), record.release))

    @contextmanager
    def _logging_refusal(self, job: str) -> Iterator[None]:
        try:
            with faults_kept_at(self._site):
                yield
        except Error as error:
            log.warning("%s refused job %s: %s", self._site, job, error, kind="job_refused", site=self._site, job=job)
            raise

    def _log_job(self, record: SiteJobRecord, kind: str, words: str, **more: object) -> None:
        """Write the daemon's line about a job's acceptance or end. In a simulation, the server's line says it all."""
        if self._setup.deployed:
            order: Order = decode(record.order.statement, Order)
            submitter = record.submitter.name
            line = f"job {order.job} ({order.name}) of {submitter} {words}"
            fields = {"site": self._site, "job": order.job, "submitter": submitter, "attempt": order.attempt}
            log.info("%s", line, kind=kind, **fields, **more)

    def _admit(
        self, job: str, signed: Signed, credential: Credential, views: Sequence[View]
    ) -> AdmittedJob | Readiness:
        """Record the job and the views that it has missed, if it may run now. Otherwise say what it waits for."""
        try:
            with self._logging_refusal(job):
                assessment = self._assess(job, signed)
                if assessment.readiness.state != "ready":
                    return assessment.readiness
                record = assessment.record
                for view in views:
                    record = structs.replace(record, concluded=after_view(record.concluded, view))
                if self._budget is not None:  # first, so that no private job has a record without a charge
                    self._budget.reserve(assessment.order, record.submitter, assessment.settings.policy.privacy)
                self._records.put(job, record)
        except Error:
            self._held.discard(job)
            self._release_budget(job)
            self._intake.drop(job)
            raise
        self._held.discard(job)
        self._log_job(record, "job_accepted", "is accepted")
        self._intake.hand_over(assessment.order, self._records.directory_of(job))
        launcher = self._launcher(assessment, credential)
        if self._budget is None:
            return AdmittedJob(launcher)
        return AdmittedJob(launcher, partial(self._budget.running, job), partial(self._approvals.failed_sums.note, job))

    def _release_budget(self, job: str) -> None:
        if self._budget is not None:
            self._budget.release(job)

    def _assess(self, job: str, signed: Signed) -> _Assessment:
        settings = self._settings()
        known = self._records.get(job)
        order, record = self._check(job, signed, known, settings)
        ruling = self._approvals.ruling(order, record.submitter, settings)
        is_new = known is None or known.order != signed
        lack = self._room.lack(order, settings.min_free_mib) if self._room is not None and is_new else None
        readiness = lack or self._intake.readiness(signed, order, record.submitter, ruling, is_new=is_new)
        return _Assessment(order, record, settings, ruling, readiness)

    def _launcher(self, assessment: _Assessment, credential: Credential) -> Launcher:
        order = assessment.order
        settings = assessment.settings
        ruling = assessment.ruling
        rules = rules_for(settings.policy, secure=order.secure, private=bool(order.privacy))
        approved_overrides: tuple[str, ...] = ()
        if ruling is Ruling.APPROVED_ALIKE and not isinstance(rules.code, tuple):
            # Nobody has read this job's own overrides, so its process holds them to the rule for a listed bundle.
            rules = structs.replace(rules, code=(order.bundle,))
            approved_overrides = (*fixed_overrides(order), *order.beyond_numbers)
        setup = structs.replace(
            self._setup,
            rules=rules,
            data=settings.data_for(order.name),
            table=settings.table,
            node_config=settings.node_config,
            max_log_mib=settings.max_log_mib,
            approved=ruling.vouches_for_code,
            approved_overrides=approved_overrides,
            listen=settings.listen,
            advertise=settings.advertise,
        )
        return Launcher(
            order=order,
            credential=credential,
            bundle=partial(self._bundle, order),
            directory=self._records.directory_of(order.job),
            site=setup,
            environment=self._environment,
            executor_settings=partial(self._executor_settings, settings),
            fork_server=self._fork_server,
            slots=self.slots,
        )

    def _executor_settings(self, when_admitted: SiteSettings) -> ExecutorSettings:
        """The settings as they are now, unless they would free a job that was let in on condition of confinement."""
        now = self._settings()
        return self._for_executor(when_admitted if when_admitted.confines and not now.confines else now)

    def _check(
        self, job: str, signed: Signed, known: SiteJobRecord | None, settings: SiteSettings
    ) -> tuple[Order, SiteJobRecord]:
        """Check all but the owner's approval, and return the order with the record that accepting it would leave."""
        # An order that was accepted before stays good, so that a running job outlives its signer's certificate.
        accepted_before = known is not None and known.order == signed
        order, signer, submitter, certificate = read_order(self._root, signed, expired_ok=accepted_before)
        if order.job != job or self._site not in order.sites:
            raise NotAuthorized("the signature is for another job, or for other sites")
        if label_fault(order.name) or any(site_faults(order.sites)):
            raise NotAuthorized("it holds a name that no job or site may have")
        if known is None:
            self._root.identify(certificate)  # the submitter's must be valid too, if another admin signed a resume
            record = SiteJobRecord(order=signed, submitter=submitter, time=time.time(), release=__version__)
        else:
            before: Order = decode(known.order.statement, Order)
            if not before.same_job(order):
                raise NotAuthorized("this id was used for other code or settings")
            first_open_attempt = before.attempt + 1 if known.finished else before.attempt
            if order.attempt < first_open_attempt:
                raise NotAuthorized(FINISHED_HERE)
            require_not_expired(self._records.directory_of(job), "it cannot be resumed here")
            concluded = known.concluded if order.attempt == before.attempt else None
            record = structs.replace(known, order=signed, finished=False, outcome=None, ended=None, concluded=concluded)
        authorize_order(settings.policy, order, signer, record.submitter)
        require_data(settings, order)
        if self._budget is not None:
            self._budget.check(order, settings.policy.privacy)
        return order, record

    async def _bundle(self, order: Order) -> bytes:
        """The job's code, from this site's own copy or else from the server. A copy stays for the owner to read."""
        if not self._setup.deployed:
            return await self._fetch_bundle(order)
        bundle = await asyncio.to_thread(self._approvals.bundle, order) or await self._fetch_bundle(order)

        def keep() -> None:
            write(self._records.directory_of(order.job) / BUNDLE, bundle)

        await to_the_end(asyncio.to_thread(keep))
        return bundle

    async def _fetch_bundle(self, order: Order) -> bytes:
        """Fetch the job's code from the server, and check it against the hash in the signed order."""
        data = bytearray()
        while len(data) < 2 * MAX_BYTES and (piece := await self._read_bundle(order.job, len(data))):
            data += piece
        if hashlib.sha256(data).hexdigest() != order.bundle:
            raise Error(NOT_AS_SIGNED)
        return bytes(data)
