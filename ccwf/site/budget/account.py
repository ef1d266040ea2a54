"""The account of what private jobs have cost a site. The daemon writes it, and the owner's console reads it."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs

from ...codec import decode
from ...errors import ConfigError, DiskFault, Error, NotAuthorized
from ...kit.files import LOCK, KitDocument, load, store
from ...kit.settings_in_force import REISSUED
from ...protocol.order import Order
from ...protocol.policy import PrivacyRule
from ...storage.sum_journal import SumJournal
from ...trust.certificates import Signer
from ...workflow.privacy import cost_in_words, fits, largest_epsilon, total_cost
from ..job_records import SiteJobRecords

ACCOUNT = "budget/account.json"
_REMEDY = "No private job runs here without it. Restore it from a backup."


class Charge(Struct, frozen=True, kw_only=True):
    """What one private job costs the site."""

    job: str
    name: str
    submitter: str
    time: float
    """When the site first accepted the job."""
    epsilon: float
    delta: float
    rho: float
    """The job's whole cost, which `epsilon` and `delta` give in its submitter's terms."""
    journal: str
    """The id of the job's journal of sums. No other journal can show what the job has left unspent."""
    spent: float = 0.0
    """The rho that the job is known to have used. It never falls."""
    is_open: bool = True
    """Whether the job may still use the rest."""

    @property
    def reserved(self) -> float:
        return 0.0 if not self.is_open or fits(self.rho, self.spent) else self.rho - self.spent


class AccountFile(KitDocument, frozen=True, kw_only=True):
    """The contents of budget/account.json."""

    charges: tuple[Charge, ...]
    crc32: int = 0
    """Of the charges, since a wrong digit would still be good JSON."""


class JournalSummary(NamedTuple):
    """What a job's journal of sums says of its cost."""

    id: str
    paid: float
    """The rho of the private sums whose input may have left."""


@dataclass(frozen=True)
class Balance:
    """A site's charges, by the job's id and oldest first, and what they add up to."""

    charges: dict[str, Charge]

    @property
    def spent(self) -> float:
        return math.fsum(charge.spent for charge in self.charges.values())

    @property
    def reserved(self) -> float:
        return math.fsum(charge.reserved for charge in self.charges.values())

    def left(self, rule: PrivacyRule) -> float:
        used = self.spent + self.reserved
        return 0.0 if fits(rule.rho, used) else rule.rho - used

    def epsilon_left(self, rule: PrivacyRule) -> float:
        """The largest epsilon, at the policy's delta, with which one more job fits."""
        return largest_epsilon(self.left(rule), rule.delta)

    def require_room(self, order: Order, rule: PrivacyRule) -> None:
        """Raise NotAuthorized unless the job fits. What it has already spent or reserved counts only once."""
        others = Balance({job: charge for job, charge in self.charges.items() if job != order.job})
        if fits(math.fsum([others.spent, others.reserved, order.rho]), rule.rho):
            return
        reserved = f", and unfinished ones have reserved {others.reserved:.4g}" if others.reserved else ""
        epsilon = others.epsilon_left(rule)
        left = f"which allows a job of up to epsilon {epsilon:g}" if epsilon else "which allows no job"
        raise NotAuthorized(
            f"the job costs {cost_in_words(total_cost(order.privacy))}, and its policy (privacy) gives all jobs "
            f"together {cost_in_words(rule.budget)}. Other jobs have spent rho {others.spent:.4g}{reserved}. "
            f"That leaves {others.left(rule):.4g}, {left}"
        )


class Account:
    """The account in one site's state folder. It is read from the disk each time, and held against the jobs' folders.

    Those keep their records and journals for good, so they show an account that has been lost or put back.
    """

    def __init__(self, state: Path, records: SiteJobRecords) -> None:
        self._state = state
        self._path = state / ACCOUNT
        self._records = records
        self._not_private: set[str] = set()  # the jobs whose records need not be read again

    def read(self) -> Balance:
        """Raises a ConfigError if the file is damaged, or is missing although a private job has run here."""
        exists = os.path.lexists(self._path)
        charges = {charge.job: charge for charge in self._stored()} if exists else {}
        for charge in self._forgotten(charges):
            if not exists:
                raise ConfigError(f"{self._path} is missing, although the private job {charge.job} ran. {_REMEDY}")
            charges[charge.job] = charge
        return Balance({job: self._brought_up_to_date(charge) for job, charge in charges.items()})

    def write(self, charges: Iterable[Charge]) -> None:
        """Return once the charges are on the disk. Raises a DiskFault that names no path of the site."""
        charges = tuple(charges)
        try:
            store(self._path, AccountFile(charges=charges, crc32=_checksum(charges)))
        except ConfigError as error:
            cause = error.__context__.strerror if isinstance(error.__context__, OSError) else "it is not writable"
            raise DiskFault(f"cannot write {ACCOUNT}: {cause}") from None

    def journal_of(self, job: str) -> JournalSummary | None:
        """None if the journal is missing or damaged."""
        with suppress(Error):
            journal = SumJournal(self._records.directory_of(job))
            return JournalSummary(journal.id, journal.rho_released)
        return None

    def paid_by(self, charge: Charge) -> float | None:
        """The rho that the job has used so far, or None if its journal cannot be relied on."""
        journal = self.journal_of(charge.job)
        return journal.paid if journal and journal.id == charge.journal and journal.paid >= charge.spent else None

    def _stored(self) -> tuple[Charge, ...]:
        file = load(self._path, AccountFile, _REMEDY)
        if file.crc32 != _checksum(file.charges):
            raise ConfigError(f"{self._path} is damaged. {_REMEDY}")
        return file.charges

    def _forgotten(self, known: Iterable[str]) -> Iterator[Charge]:
        """A charge for each private job that has a record at the site, and is not among the `known`."""
        for job in sorted(set(self._records.ids_in(self._state)).difference(known, self._not_private)):
            try:
                record = self._records.require(job)
            except Error as error:
                if (journal := self.journal_of(job)) and journal.paid:
                    raise ConfigError(f"{self._path} lacks a private job, and {error}") from None
                continue
            order: Order = decode(record.order.statement, Order)
            if not order.privacy:
                self._not_private.add(job)
                continue
            journal = self.journal_of(job)
            charge = new_charge(order, record.submitter, record.time or 0.0, journal.id if journal else "")
            yield structs.replace(charge, is_open=not record.finished, spent=0.0 if journal else charge.rho)

    def _brought_up_to_date(self, charge: Charge) -> Charge:
        """The charge with what the job's journal has gained since it was written."""
        paid = None if fits(charge.rho, charge.spent) else self.paid_by(charge)
        return charge if paid is None else structs.replace(charge, spent=paid)


def require_account_moved(kit: Path, state: Path) -> None:
    """Raise a ConfigError if a reissued kit is to start its budget afresh, in a folder where no daemon has run.

    The site has existed before, so that folder has probably taken the place of one with an account.
    """
    if (kit / REISSUED).exists() and not (state / LOCK).exists() and not (state / ACCOUNT).exists():
        raise ConfigError(
            f"{state / ACCOUNT} is missing, and this kit was renewed or replaced, so the privacy budget would start "
            "afresh. Move budget/ and jobs/ here from the site's old folder. "
            'If the site has never run a private job, write {"charges": []} into that file.'
        )


def new_charge(order: Order, submitter: Signer, time: float, journal: str) -> Charge:
    cost = total_cost(order.privacy)
    return Charge(
        job=order.job,
        name=order.name,
        submitter=submitter.name,
        time=time,
        epsilon=cost.epsilon,
        delta=cost.delta,
        rho=order.rho,
        journal=journal,
    )


def _checksum(charges: Iterable[Charge]) -> int:
    return zlib.crc32(msgspec.json.Encoder().encode_lines(charges))
