"""The owner's decisions, in the folder `decisions/`. Only the owner's console writes them.

jobs/<id>.json       a job's order, and every decision on it
terms/<digest>.json  the latest approval or rejection of a job with these terms
names/<digest>.json  the latest approval of a job with this name, and in <digest>.bundle that job's files
drain.json           is there while the site takes no new jobs
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import Struct, structs

from ...errors import ConfigError
from ...kit.files import LOCK, KitDocument, load, store, write
from ...protocol.order import Order
from ...trust.certificates import Signed, Signer

DECISIONS = "decisions"
MAX_REASON = 1000  # characters
_REMEDY = "Restore it from a backup, or remove it and decide again."
D = TypeVar("D", bound=KitDocument)


class Decision(Struct, frozen=True, kw_only=True):
    """One decision of a site's owner on one job."""

    kind: Literal["approved", "rejected", "aborted"]
    job: str
    attempt: int
    """The job's latest attempt at the time."""
    terms: str
    data: str | None
    """The path that the job would have been given at the time."""
    time: float
    user: str
    """The login name of whoever decided."""
    reason: str = ""

    def stops(self, order: Order) -> bool:
        """Whether it ends that attempt at the job. A later attempt waits for a new decision."""
        return self.kind != "approved" and order.attempt <= self.attempt


class ReviewedJob(KitDocument, frozen=True, kw_only=True):
    """A job that the owner has read or decided on.

    It is kept for good. So no other order can take the job's id, or the beginning of that id, between the owner's
    reading and approving.
    """

    order: Signed
    submitter: Signer
    time: float
    """When the job first came to this site."""
    decisions: tuple[Decision, ...] = ()
    """Oldest first."""


class _LatestDecision(KitDocument, frozen=True):
    """A file in terms/ or names/."""

    decision: Decision


class Drain(KitDocument, frozen=True):
    """The contents of drain.json, which tell whoever finds it who has drained the site, and when."""

    time: float
    user: str


class Decisions:
    """The folder `decisions/` of one site. Every method goes to the disk, to see what a console has written."""

    def __init__(self, state: Path) -> None:
        self._folder = state / DECISIONS

    def ids(self) -> list[str]:
        return [path.stem for path in self._folder.glob("jobs/*.json")]

    def reviewed(self, job: str) -> ReviewedJob | None:
        return _read(self._job_path(job), ReviewedJob)

    def on_job(self, job: str) -> Decision | None:
        reviewed = self.reviewed(job)
        return reviewed.decisions[-1] if reviewed and reviewed.decisions else None

    def on_terms(self, terms: str) -> Decision | None:
        latest = _read(self._terms_path(terms), _LatestDecision)
        return latest.decision if latest else None

    def last_approved(self, name: str) -> Decision | None:
        latest = _read(self._name_path(name), _LatestDecision)
        return latest.decision if latest else None

    def has_approval_since(self, time: float) -> bool:
        """Whether the owner has approved any job after that time."""
        latest = (_read(path, _LatestDecision) for path in self._folder.glob("names/*.json"))
        return any(each is not None and each.decision.time > time for each in latest)

    def bundle_path(self, name: str) -> Path:
        """The file that holds the bundle of the last approved job of that name."""
        return self._name_path(name).with_suffix(".bundle")

    def is_drained(self) -> bool:
        return os.path.lexists(self._folder / "drain.json")

    def set_drain(self, drain: Drain | None) -> None:
        with self._writing():
            if drain is None:
                (self._folder / "drain.json").unlink(missing_ok=True)
            else:
                store(self._folder / "drain.json", drain)

    def note_reading(self, job: str, seen: ReviewedJob) -> None:
        """Record that the owner has been shown this job."""
        with self._writing():
            if self.reviewed(job) is None:
                store(self._job_path(job), seen)

    def approve(self, seen: ReviewedJob, decision: Decision, name: str, bundle: bytes) -> None:
        with self._writing():
            write(self.bundle_path(name), bundle)  # first, so that a full disk approves nothing
            self._add(seen, decision)
            store(self._terms_path(decision.terms), _LatestDecision(decision))
            store(self._name_path(name), _LatestDecision(decision))

    def turn_down(self, seen: ReviewedJob, decision: Decision) -> None:
        """Record a rejection or an abort.

        A rejection also withdraws the approval of the job's terms, and of those that it had under another data path.
        """
        with self._writing():
            on_job = self._add(seen, decision)
            if decision.kind == "rejected":
                for terms in {each.terms for each in on_job}:
                    store(self._terms_path(terms), _LatestDecision(decision))

    def _add(self, seen: ReviewedJob, decision: Decision) -> tuple[Decision, ...]:
        """Store a decision with the earlier ones on its job, and return them all."""
        decisions = (*(self.reviewed(decision.job) or seen).decisions, decision)
        store(self._job_path(decision.job), structs.replace(seen, decisions=decisions))
        return decisions

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Wait for other consoles to finish writing, and turn an OSError into a ConfigError."""
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            with os.fdopen(os.open(self._folder / LOCK, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise ConfigError(f"cannot write to {self._folder}: {error.strerror}.") from None

    def _job_path(self, job: str) -> Path:
        return self._folder / "jobs" / f"{job}.json"

    def _terms_path(self, terms: str) -> Path:
        return self._folder / "terms" / f"{terms}.json"

    def _name_path(self, name: str) -> Path:
        return self._folder / "names" / f"{hashlib.sha256(name.encode()).hexdigest()}.json"


def _read(path: Path, kind: type[D]) -> D | None:
    """The document, or None if there is no such file. One that cannot be read never passes for a missing one."""
    try:
        path.lstat()
    except FileNotFoundError:
        return None
    except OSError:
        pass  # `load` puts it into words
    return load(path, kind, _REMEDY)
