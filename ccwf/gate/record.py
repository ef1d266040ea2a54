"""A site's own record of what has left it: a file of JSON lines for each job, and one for all that belongs to none.

ccwf only ever appends to these files. They are in a folder of their own, which nothing that clears a job touches.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash
from msgspec import Struct

from ..errors import DiskFault, Error, too_new

SENT = "sent"  # the record's folder, within the site's state
NO_JOB = "site"  # in place of a job's id, for what belongs to no job that the site knows
FORMAT = 1
SYNC_DELAY = 1.0  # seconds for which entries are gathered before they are forced onto the disk


class SentScore(Struct, frozen=True, omit_defaults=True):
    """A count of examples that has left, with its metrics. A value that is not finite is read back as None."""

    examples: int
    metrics: dict[str, float | None]
    of: str = ""
    """It is `update` for those of training. In a message with several, it says which this is."""


class SentEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of the record: something that was handed to the network."""

    format: int
    time: float
    """Unix time."""
    to: str
    kind: str
    """A value of `Kind`."""
    bytes: int
    count: int = 1
    """How many messages it stands for. It is 0 for bytes that belong to the message of an earlier entry."""
    digest: str = ""
    """The name of a hash, a colon, and the hash of the content before it was sealed."""
    workflow: str = ""
    round: int | None = None
    about: str = ""
    """The text of a status, a warning or an error, or else what the thing is."""
    scores: list[SentScore] = []
    logged: list[tuple[str, float | None, int | None]] = []
    """The name, value and step of each value from `ctx.log`."""


class _Versioned(Struct):
    """The one field that entries have in every format."""

    format: int


class CannotRecord(DiskFault):
    """The record cannot be written, so the thing that it was to describe must not leave."""


def digest_of(data: bytes | memoryview) -> str:
    """Return the digest of an entry. It is XXH3, since SHA-256 of a large model would take a good part of a round."""
    return f"xxh128:{xxhash.xxh3_128_hexdigest(data)}"


class SentRecord:
    """The writer of the record. A site's daemon and its job processes each have one, and append to the same files.

    An entry is one write to a file that is opened for it alone, and it begins with a line break. So whatever a killed
    writer or a full disk has left of an entry spoils no other. Once `add` returns, the entry outlives its process.
    Waiting for the disk too would slow every message, so a `durable` record does that in a thread, soon afterwards.
    """

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self.folder = folder
        self._durable = durable
        self._lock = threading.Lock()
        self._unsynced: set[str] = set()

    def add(self, job: str, entry: SentEntry) -> None:
        """Append an entry to the file of `job`, which is a job's id or NO_JOB. Raises CannotRecord."""
        line = b"\n" + msgspec.json.encode(entry)
        path = f"{self.folder}/{job}.jsonl"
        try:
            descriptor = self._open(path)
            try:
                # After a short write the whole is written again, which either works or says why it does not.
                while os.write(descriptor, line) < len(line):
                    pass
            finally:
                os.close(descriptor)
        except OSError as error:
            reason = os.strerror(error.errno or 0)  # without the path, since this text leaves the site
            problem = f"the site cannot write its record of what leaves ({reason})"
            raise CannotRecord(f"{problem}, and sends nothing until it can") from None
        if self._durable:
            self._sync_soon(path)

    def _open(self, path: str) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        try:
            return os.open(path, flags, 0o600)
        except FileNotFoundError:
            self.folder.mkdir(parents=True, exist_ok=True)
            return os.open(path, flags, 0o600)

    def _sync_soon(self, path: str) -> None:
        with self._lock:
            if not self._unsynced:
                timer = threading.Timer(SYNC_DELAY, self._sync)
                timer.daemon = True
                timer.start()
            self._unsynced.add(path)

    def _sync(self) -> None:
        with self._lock:
            paths = self._unsynced
            self._unsynced = set()
        for path in (*paths, str(self.folder)):
            with suppress(OSError):  # the entries have left by now, and the next `add` meets a lasting fault too
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def recorded_jobs(folder: Path) -> list[str]:
    """Return the ids of the jobs that have a file in the record, and NO_JOB if there is one for the rest."""
    try:  # not by `glob`, to which a folder that it may not read looks empty
        return sorted(path.stem for path in folder.iterdir() if path.suffix == ".jsonl")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}.") from None


def read_entries(folder: Path, job: str) -> Iterator[SentEntry | None]:
    """Yield a job's entries in the order in which they were written, and None for each line that is damaged."""
    path = folder / f"{job}.jsonl"
    try:
        with path.open("rb") as file:
            for line in file:
                if line.strip():
                    yield _decoded(line, path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None


def _decoded(line: bytes, path: Path) -> SentEntry | None:
    try:
        if (found := msgspec.json.decode(line, type=_Versioned).format) > FORMAT:
            raise Error(too_new(path, found, FORMAT))
        return msgspec.json.decode(line.decode(), type=SentEntry)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
