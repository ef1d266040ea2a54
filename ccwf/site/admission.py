"""Deciding whether a job may run at this site."""

import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from msgspec import structs

from ..codec import decode
from ..config.names import label_fault, site_faults
from ..errors import Error, NotAuthorized
from ..job.folder import MAX_BYTES
from ..job.links import is_probe
from ..job.signed import Confirmation, read_order
from ..kit.settings import SiteSettings
from ..logs import log
from ..process.fork_server import ForkServer
from ..process.job_slots import JobSlots
from ..process.launch import Launcher
from ..process.pipe import SiteSetup
from ..protocol.messages import View
from ..protocol.order import Order
from ..sandbox.settings import ExecutorSettings
from ..trust.certificates import Identity, Root, Signed
from ..trust.credentials import make_credential
from ..version import __version__
from .authorization import authorize_order, faults_kept_at
from .conclusion import FINISHED_HERE, after_view
from .job_records import SiteJobRecord, SiteJobRecords


class Admission:
    """The site's own check of each order and view that it is sent, since it does not trust the server.

    It covers an order's signature, the admin's role, the site's policy and its own records of earlier attempts.
    `settings` is called anew for every job, so that a change of policy needs no restart.
    """

    def __init__(
        self,
        identity: Identity,
        *,
        settings: Callable[[], SiteSettings],
        setup: SiteSetup,
        records: SiteJobRecords,
        read_bundle: Callable[[str, int], Awaitable[bytes]],
        environment: Mapping[str, str],
        executor_settings: Callable[[], ExecutorSettings] = ExecutorSettings,
        fork_server: ForkServer | None = None,
    ) -> None:
        self._identity = identity
        self._site = identity.name
        self._root = Root(identity.root)
        self._settings = settings
        self._setup = setup
        self._records = records
        self._read_bundle = read_bundle
        self._environment = environment
        self._executor_settings = executor_settings
        self._fork_server = fork_server
        self.slots = JobSlots(identity.name, settings().max_jobs)

    def accept(self, job: str, signed: Signed) -> Launcher:
        """Record the job and return its launcher. Raises an Error that names the rule if it may not run here."""
        with self._logging_refusal(job):
            settings = self._settings()
            order = self._check_and_record(job, signed, settings)
        setup = structs.replace(
            self._setup,
            rules=settings.policy,
            data=settings.data_for(order.name),
            table=settings.table,
            approved=order.bundle in settings.policy.code,
            listen=settings.listen,
            advertise=settings.advertise,
        )
        return Launcher(
            order=order,
            credential=make_credential(self._identity, job, self._site),
            bundle=partial(self._fetch_bundle, order),
            directory=self._records.directory_of(job),
            site=setup,
            environment=self._environment,
            executor_settings=self._executor_settings,
            fork_server=self._fork_server,
            slots=self.slots,
        )

    def enter(self, job: str, view: View) -> None:
        """Record that the job enters a view. Raises an Error if that would run a finished workflow again."""
        with self._logging_refusal(job):
            if (record := self._records.get(job)) is None:
                raise Error("the site's record of it was removed while it ran")
            if (concluded := after_view(record.concluded, view)) != record.concluded:
                self._records.put(job, structs.replace(record, concluded=concluded))

    def finish(self, job: str, order: Signed) -> None:
        """Record that this attempt at the job is over, so that its order is never accepted again."""
        try:
            if (record := self._records.get(job)) and record.order == order:
                self._records.put(job, structs.replace(record, finished=True))
        except Error as error:
            log.error("%s", error, job=job)

    def confirm(self, job: str) -> Signed:
        """Sign a statement, for an admin, of which order this site has accepted under that id."""
        if (record := self._records.get(job)) is None:
            raise Error(f"{self._site} does not know job {job}.")
        return self._identity.sign(Confirmation(decode(record.order.statement, Order), record.release))

    @contextmanager
    def _logging_refusal(self, job: str) -> Iterator[None]:
        try:
            with faults_kept_at(self._site):
                yield
        except Error as error:
            log.warning("%s refused job %s: %s", self._site, job, error, job=job)
            raise

    def _check_and_record(self, job: str, signed: Signed, settings: SiteSettings) -> Order:
        known = self._records.get(job)
        # An order that was accepted before stays good, so that a running job outlives its signer's certificate.
        accepted_before = known is not None and known.order == signed
        order, signer, submitter, certificate = read_order(self._root, signed, expired_ok=accepted_before)
        if order.job != job or self._site not in order.sites:
            raise NotAuthorized("the signature is for another job, or for other sites")
        if label_fault(order.name) or any(site_faults(order.sites)):
            raise NotAuthorized("it holds a name that no job or site may have")
        if known is None:
            self._root.identify(certificate)  # the submitter's must be valid too, if another admin signed a resume
            record = SiteJobRecord(order=signed, submitter=submitter, release=__version__)
        else:
            before: Order = decode(known.order.statement, Order)
            if not before.same_job(order):
                raise NotAuthorized("this id was used for other code or settings")
            first_open_attempt = before.attempt + 1 if known.finished else before.attempt
            if order.attempt < first_open_attempt:
                raise NotAuthorized(FINISHED_HERE)
            concluded = known.concluded if order.attempt == before.attempt else None
            record = structs.replace(known, order=signed, finished=False, concluded=concluded)
        authorize_order(settings.policy, order, signer, record.submitter)
        if isinstance(settings.data, dict) and order.name not in settings.data and not is_probe(order):
            raise NotAuthorized(f"`data` in its settings.yaml has no path for a job named {order.name!r}")
        self._records.put(job, record)
        return order

    async def _fetch_bundle(self, order: Order) -> bytes:
        """Fetch the job's code from the server, and check it against the hash in the signed order."""
        data = bytearray()
        while len(data) < 2 * MAX_BYTES and (piece := await self._read_bundle(order.job, len(data))):
            data += piece
        if hashlib.sha256(data).hexdigest() != order.bundle:
            raise Error("the code that the server sent is not what the submitter signed")
        return bytes(data)
