"""The daemon's care of the privacy budget: it reserves each private job's cost, and gives back what was not used."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from ...errors import ConfigError, DiskFault, Error, NotAuthorized
from ...logs import log
from ...protocol.order import Order
from ...protocol.policy import PrivacyRule
from ...storage.sum_journal import JOURNAL, begin_journal
from ...trust.certificates import Signer
from ..job_records import SiteJobRecords
from .account import ACCOUNT, Account, Balance, new_charge


class BudgetKeeper:
    """The only writer of a site's `Account`. No method yields to the event loop, so two jobs cannot share a remainder.

    A job's process starts only after `reserve`, and its charge is settled only once no process of it runs or is about
    to. So it does no harm if the server says falsely that a job is over: the job then has to reserve again.
    """

    def __init__(self, state: Path, records: SiteJobRecords) -> None:
        self._account = Account(state, records)
        self._records = records
        self._admitted: set[str] = set()  # the jobs whose process may start without another call of `reserve`
        self._running: set[str] = set()
        self._open: set[str] = set()  # the jobs that are known to hold a reservation

    def check(self, order: Order, rule: PrivacyRule | None) -> None:
        """Raise an Error if `reserve` would refuse the job now. Nothing is written."""
        if order.privacy:
            self._balance_with_room(order, rule)

    def reserve(self, order: Order, submitter: Signer, rule: PrivacyRule | None) -> None:
        """Put a private job's whole cost on the disk, or raise an Error. Without a rule there is no limit."""
        if not order.privacy:
            return
        charges = self._balance_with_room(order, rule).charges
        if earlier := charges.get(order.job):
            charge = structs.replace(new_charge(order, submitter, earlier.time, earlier.journal), spent=earlier.spent)
        else:
            charge = new_charge(order, submitter, time.time(), self._begin_journal(order.job))
        self._account.write((charges | {order.job: charge}).values())
        self._admitted.add(order.job)
        self._open.add(order.job)

    @contextmanager
    def running(self, job: str) -> Iterator[None]:
        """Keep the job's reservation for the length of the block, within which its process starts and ends."""
        self._running.add(job)
        try:
            yield
        finally:
            self._running.discard(job)
            self.settle(job)

    def release(self, job: str) -> None:
        """Note that no further process of the job starts unless it is admitted again."""
        self._admitted.discard(job)
        self.settle(job)

    def settle(self, job: str) -> None:
        """Give back what the job has not used, unless it may yet use it. Without a sound journal that is nothing."""
        if job not in self._open or job in self._admitted or job in self._running:
            return
        try:
            charges = self._account.read().charges
            if (charge := charges.get(job)) and charge.is_open:
                if (spent := self._account.paid_by(charge)) is None:
                    log.warning("job %s is charged in full, since its %s is lost or damaged", job, JOURNAL, job=job)
                    spent = max(charge.rho, charge.spent)
                self._account.write((charges | {job: structs.replace(charge, spent=spent, is_open=False)}).values())
            self._open.discard(job)
        except Error as error:  # the reservation stays, and is settled when the daemon next connects
            log.error("%s", error, job=job)

    def unsettled(self) -> list[str]:
        """The jobs with a reservation. They may have ended while the site was away, which only the server knows."""
        try:
            self._open |= {job for job, charge in self._account.read().charges.items() if charge.is_open}
        except Error as error:
            log.error("%s", error)
        return sorted(self._open)

    def _balance_with_room(self, order: Order, rule: PrivacyRule | None) -> Balance:
        try:
            balance = self._account.read()
        except ConfigError as error:
            log.error("%s", error)  # which has the site's paths
            raise NotAuthorized(f"it cannot tell what is left of its privacy budget, for want of {ACCOUNT}") from None
        if (charge := balance.charges.get(order.job)) and self._account.paid_by(charge) is None:
            raise NotAuthorized(f"the job's {JOURNAL} is lost, damaged or outdated, so it cannot tell what it has sent")
        if rule is not None:
            balance.require_room(order, rule)
        return balance

    def _begin_journal(self, job: str) -> str:
        """Return the journal's id. It is begun here, so that a job without one is known to have lost it."""
        try:
            begin_journal(self._records.directory_of(job))
        except Error as error:
            raise DiskFault(str(error)) from None
        if (journal := self._account.journal_of(job)) is None:
            raise NotAuthorized(f"the job's {JOURNAL} is damaged, so it cannot tell what it has sent")
        return journal.id
