"""Deciding whether a job may run at this site, and running it when there is room."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping

from msgspec import structs

from .. import __version__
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
from ..trust.certificates import Identity, Root, Signed
from ..trust.credentials import make_credential
from .authorization import authorize_order, faults_kept_at
from .conclusion import FINISHED_HERE, after_view
from .job_records import SiteJobRecord, SiteJobRecords


class Admission:
    """`settings` is called for every job, so that a change of policy needs no restart."""

    def __init__(
        self,
        identity: Identity,
        settings: Callable[[], SiteSettings],
        setup: SiteSetup,
        records: SiteJobRecords,
        read_bundle: Callable[[str, int], Awaitable[bytes]],
        environment: Mapping[str, str],
        nursery: ForkServer | None = None,
    ) -> None:
        self._identity = identity
        self._site, self._root, self._settings = identity.name, Root(identity.root), settings
        self._setup, self._records, self._read_bundle = setup, records, read_bundle
        self._environment, self._nursery = environment, nursery
        self.slots = JobSlots(identity.name, settings().max_jobs)

    def accept(self, job: str, signed: Signed) -> Launcher:
        try:
            with faults_kept_at(self._site):
                settings = self._settings()
                order = self._check(job, signed, settings)
        except Error as error:
            log.warning("%s refused job %s: %s", self._site, job, error, job=job)
            raise
        setup = structs.replace(
            self._setup,
            rules=settings.policy,
            data=settings.data_for(order.name),
            table=settings.table,
            listen=settings.listen,
            advertise=settings.advertise,
        )
        return Launcher(
            order=order,
            credential=make_credential(self._identity, job, self._site),
            bundle=lambda: self._fetch(order),
            directory=self._records.directory_of(job),
            site=setup,
            environment=self._environment,
            fork_server=self._nursery,
            slots=self.slots,
        )

    def enter(self, job: str, view: View) -> None:
        try:
            with faults_kept_at(self._site):
                if (record := self._records.get(job)) is None:
                    raise Error("the site's record of it was removed while it ran")
                if (concluded := after_view(record.concluded, view)) != record.concluded:
                    self._records.put(job, structs.replace(record, concluded=concluded))
        except Error as error:
            log.warning("%s refused job %s: %s", self._site, job, error, job=job)
            raise

    def finish(self, job: str, order: Signed) -> None:
        try:
            if (record := self._records.get(job)) and record.order == order:
                self._records.put(job, structs.replace(record, finished=True))
        except Error as error:
            log.error("%s", error, job=job)

    def confirm(self, job: str) -> Signed:
        """This site's word, for an admin, on which order it has accepted under that id."""
        if (record := self._records.get(job)) is None:
            raise Error(f"{self._site} does not know job {job}.")
        return self._identity.sign(Confirmation(decode(record.order.statement, Order), record.release))

    def _check(self, job: str, signed: Signed, settings: SiteSettings) -> Order:
        known = self._records.get(job)
        again = known is not None and known.order == signed  # a job outlives its submitter's certificate
        order, signer, submitter, certificate = read_order(self._root, signed, expired_ok=again)
        if order.job != job or self._site not in order.sites:
            raise NotAuthorized("the signature is for another job, or for other sites")
        if label_fault(order.name) or any(site_faults(order.sites)):
            raise NotAuthorized("it holds a name that no job or site may have")
        if known is None:
            self._root.identify(certificate)  # a resume does not make up for a submitter's expired certificate
            record = SiteJobRecord(order=signed, submitter=submitter, release=__version__)
        else:
            before: Order = decode(known.order.statement, Order)
            if not before.same_job(order):
                raise NotAuthorized("this id was used for other code or settings")
            if order.attempt < before.attempt + known.finished:
                raise NotAuthorized(FINISHED_HERE)
            concluded = known.concluded if order.attempt == before.attempt else None
            record = structs.replace(known, order=signed, finished=False, concluded=concluded)
        authorize_order(settings.policy, order, signer, record.submitter)
        if isinstance(settings.data, dict) and order.name not in settings.data and not is_probe(order):
            raise NotAuthorized(f"`data` in its settings.yaml has no path for a job named {order.name!r}")
        self._records.put(job, record)
        return order

    async def _fetch(self, order: Order) -> bytes:
        data = bytearray()
        while len(data) < 2 * MAX_BYTES and (piece := await self._read_bundle(order.job, len(data))):
            data += piece
        if hashlib.sha256(data).hexdigest() != order.bundle:
            raise Error("the code that the server sent is not what the submitter signed")
        return bytes(data)
