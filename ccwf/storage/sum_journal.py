"""A site's journal of a job's sums: how far they have come, with whom, and which models the sites have agreed on.

The file has one line of JSON for each entry, and only grows. So an entry costs one write that is forced onto the disk.
It holds hashes and names, and none of the numbers that were summed.

A site that overlooked the loss of an entry could give a sum a second input. So the first line has the length and the
checksum of the entries. It is overwritten once an entry is on the disk, so a crash may leave it behind but never ahead.
"""

import math
import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import msgspec

from ..disk import replacing
from ..errors import Error, too_new
from ..protocol.messages import CheckpointRef
from .recovery_files import Point

if TYPE_CHECKING:
    from ..tensors.packed import Packed

JOURNAL = "sums.jsonl"  # beside the recovery folder and not in it, since `delete_job` removes that
FORMAT = 1
_HEAD_SIZE = 128  # bytes of the first line
_DAMAGED = f"the job's {JOURNAL} is damaged, so the site cannot tell what it has sent"


class Slot(NamedTuple):
    """The place of one sum in a job. Slots are ordered as their sums are.

    The label is no part of it, but of the context. So a repeated round cannot get a second input under a new label.
    """

    workflow: int
    round: int
    number: int
    """How many sums came before it in the round."""


class _JournalHead(msgspec.Struct, frozen=True):
    """The file's first line."""

    format: int
    id: str
    size: int
    """How many bytes of entries follow, at least."""
    crc32: int
    """Of those bytes."""

    def line(self) -> bytes:
        return msgspec.json.encode(self).ljust(_HEAD_SIZE - 1) + b"\n"


class CohortEntry(msgspec.Struct, frozen=True, tag="cohort"):
    """The sites of every sum in the job, and the ids of their journals."""

    sites: tuple[str, ...]
    journals: dict[str, str]


class HasDataEntry(msgspec.Struct, frozen=True, tag="contribution"):
    """Whether this site's updates have any weight. That must hold for the whole job."""

    has_data: bool


class ReleaseEntry(msgspec.Struct, frozen=True, tag="release", omit_defaults=True):
    """A slot whose input may have left. The other fields are set if it is computed from a stored update."""

    slot: Slot
    context: bytes = b""
    update: bytes = b""
    """The checksum of that update's file."""


class AgreementEntry(msgspec.Struct, frozen=True, tag="agreement"):
    """The digest of a round's model in a secure job, for which every other site has told this one the same."""

    view: int
    round: int
    model: bytes


class RefusalEntry(msgspec.Struct, frozen=True, tag="refusal"):
    """That this site was told a total which cannot be true, and joins no more of the job's sums."""


class ReopeningEntry(msgspec.Struct, frozen=True, tag="reopening"):
    """That the job has gone back into this workflow, with an admin's signature.

    The slots of that workflow stay released. The later ones start from another commit, so their slots are new ones.
    """

    workflow: int


class KeptScoreEntry(msgspec.Struct, frozen=True, tag="score"):
    """That this site has scored an earlier workflow's model, and keeps the score in the file of this name."""

    name: str


class PinEntry(msgspec.Struct, frozen=True, tag="pin"):
    """The hash of a text that a workflow has pinned, such as a table's digest. It must hold for the whole job."""

    name: str
    hash: bytes


class PaymentEntry(msgspec.Struct, frozen=True, tag="payment"):
    """What a private sum costs. It is written before the sum's function sees the data."""

    slot: Slot
    rho: float


JournalEntry: TypeAlias = (
    CohortEntry
    | HasDataEntry
    | ReleaseEntry
    | AgreementEntry
    | RefusalEntry
    | ReopeningEntry
    | KeptScoreEntry
    | PinEntry
    | PaymentEntry
)


class SumJournal:
    """What the entries of one journal add up to, and the way to add another."""

    def __init__(self, directory: Path) -> None:
        """Read the journal in a site's folder of a job. Raises an Error if there is none, or it is damaged."""
        self._released: dict[int, Slot] = {}  # the latest of each workflow
        self.cohort: CohortEntry | None = None
        self.has_data: bool | None = None
        self.from_updates: dict[Slot, ReleaseEntry] = {}
        """The released slots whose inputs are computed from a stored update."""
        self.agreed: dict[Point, bytes] = {}
        """The digest of the one model that each round of each view may commit."""
        self.reopenings = 0
        self.agreed_since_reopening: set[Point] = set()
        self.scores: set[str] = set()
        self.pins: dict[str, bytes] = {}
        self.payments: list[PaymentEntry] = []
        self.paid: dict[Slot, float] = {}
        """The rho that each slot's input may have."""
        self.refuses = False
        self._path = directory / JOURNAL
        try:
            with self._path.open("rb") as file:
                os.fsync(file.fileno())  # a process may have been killed between writing an entry and this
                first_line = file.readline()
                text = file.read()
            text = text[: text.rfind(b"\n") + 1]  # nothing was done on the strength of an entry that a crash cut short
            fields = msgspec.json.decode(first_line.decode(), type=dict[str, Any])
            if (found := msgspec.convert(fields.get("format"), int)) > FORMAT:
                raise Error(too_new(JOURNAL, found, FORMAT))
            head = msgspec.convert(fields, _JournalHead)
            if first_line != head.line() or len(text) < head.size or zlib.crc32(text[: head.size]) != head.crc32:
                raise Error(_DAMAGED)
            self.id = head.id
            """Random. Peers pin it, and so notice a site that has lost its journal."""
            self._head = _JournalHead(FORMAT, head.id, len(text), zlib.crc32(text))
            decoder = msgspec.json.Decoder(JournalEntry)
            for line in text.decode().split("\n")[:-1]:
                self._take(decoder.decode(line))
        except OSError as error:
            raise Error(f"cannot read the job's {JOURNAL}: {error.strerror}") from None
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            raise Error(_DAMAGED) from None

    @property
    def released(self) -> Slot | None:
        """The latest slot whose input may have left."""
        return max(self._released.values(), default=None)

    @property
    def rho_released(self) -> float:
        """What the private sums cost whose input may have left. One that failed before that has shown nothing."""
        latest = self.released
        return math.fsum(payment.rho for payment in self.payments if latest is not None and payment.slot <= latest)

    def add(self, *entries: JournalEntry) -> None:
        """Append the entries, and wait until they are on the disk."""
        lines = msgspec.json.Encoder().encode_lines(entries)
        head = _JournalHead(FORMAT, self.id, self._head.size + len(lines), zlib.crc32(lines, self._head.crc32))
        try:
            with self._path.open("r+b") as file:
                file.seek(_HEAD_SIZE + self._head.size)
                file.truncate()
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
                os.pwrite(file.fileno(), head.line(), 0)
        except OSError as error:
            raise _cannot_write(error) from None
        self._head = head
        for entry in entries:
            self._take(entry)

    def _take(self, entry: JournalEntry) -> None:
        match entry:
            case CohortEntry():
                self.cohort = entry
            case HasDataEntry():
                self.has_data = entry.has_data
            case AgreementEntry():
                self.agreed[Point(entry.view, entry.round)] = entry.model
                self.agreed_since_reopening.add(Point(entry.view, entry.round))
            case KeptScoreEntry(name):
                self.scores.add(name)
            case PinEntry():
                self.pins[entry.name] = entry.hash
            case PaymentEntry(slot, rho):
                self.payments.append(entry)
                self.paid[slot] = rho
            case RefusalEntry():
                self.refuses = True
            case ReopeningEntry(workflow):
                self.reopenings += 1
                self.agreed_since_reopening.clear()
                self._released = {index: slot for index, slot in self._released.items() if index <= workflow}
                self.paid = {slot: rho for slot, rho in self.paid.items() if slot.workflow <= workflow}
                self.from_updates = {
                    slot: each for slot, each in self.from_updates.items() if slot.workflow <= workflow
                }
            case ReleaseEntry(slot):
                self._released[slot.workflow] = max(slot, self._released.get(slot.workflow, slot))
                if entry.update:
                    self.from_updates[entry.slot] = entry


def begin_journal(directory: Path) -> None:
    """Write a journal without entries, unless there is one."""
    if not (directory / JOURNAL).exists():
        try:
            with replacing(directory / JOURNAL) as partial:
                partial.write_bytes(_JournalHead(FORMAT, os.urandom(16).hex(), size=0, crc32=0).line())
        except OSError as error:
            raise _cannot_write(error) from None


def check_result(directory: Path, commit: CheckpointRef, model: "Packed") -> None:
    """Check a commit's model before a site of a secure job writes it. Its holder, or the server, may have lied."""
    from ..tensors.frozen.content_digest import content_digest  # late, since a daemon reads journals and has no NumPy

    if SumJournal(directory).agreed.get(Point(commit.view, commit.round)) != content_digest(model):
        raise Error(
            f"the model that is committed for round {commit.round} is not the one that all sites have agreed on"
        )


def _cannot_write(error: OSError) -> Error:
    return Error(f"cannot write the job's {JOURNAL}: {error.strerror}. Make room, then resume the job")
