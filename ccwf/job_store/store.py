"""The server's SQLite database: jobs, their events (rounds among them), and the audit trail. It holds no weights."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from ..codec import decode, encode
from ..errors import ConfigError, Error, ProtocolError, escaped
from ..protocol.events import Event, Status
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.pieces import in_pieces
from ..protocol.requests import AuditEntry
from ..supervision.commit_ledger import CommitLedger
from ..trust.certificates import Signed, Signer
from .migration import VERSION as VERSION
from .migration import migrate, read_ledger

STORE = "jobs.db"  # within the server's folder
PAGE_BYTES = 4 * 2**20
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, bundle TEXT NOT NULL, status TEXT NOT NULL, submitted REAL NOT NULL,
    record BLOB NOT NULL, ledger BLOB NOT NULL
);
CREATE INDEX jobs_by_time ON jobs (submitted);
CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL, kind TEXT NOT NULL, body BLOB NOT NULL);
CREATE INDEX events_by_job ON events (job, seq);
CREATE TABLE audit (time REAL NOT NULL, who TEXT, action TEXT, target TEXT, outcome TEXT);
CREATE TABLE disabled (site TEXT PRIMARY KEY);
CREATE TABLE deleted (
    job TEXT NOT NULL, site TEXT NOT NULL, told INTEGER NOT NULL, unsaved BLOB, PRIMARY KEY (job, site)
);
CREATE TABLE process_keys (job TEXT NOT NULL, site TEXT NOT NULL, key BLOB NOT NULL UNIQUE, PRIMARY KEY (job, site));
PRAGMA user_version = {VERSION};
COMMIT;
"""
# What the server has seen of the sites. No job depends on it, so a store of any format gets it empty.
_PRESENCE = "CREATE TABLE IF NOT EXISTS presence (site TEXT PRIMARY KEY, away_since REAL, standbys BLOB NOT NULL)"


class StoreError(Error):
    """A write to the job store that failed. The server then stops, since it may act only on what it has stored."""


class JobRecord(Struct, kw_only=True):
    """A job's signed order, and where the job stands. The field names are stored, and times are Unix times."""

    signed: Signed
    submitter: Signer
    status: Status = Status.SUBMITTED
    submitted: float
    queued: float
    """When it last joined the queue: at its submission, or when it was resumed."""
    started: float | None = None
    ended: float | None = None
    workflow: str | None = None
    round: int | None = None
    aborted: str | None = None
    """The reason for an abort. It is set as soon as the abort is asked for, so that a restart does not undo that."""


class StoredJob(Struct):
    """A job as the store holds it: its record and its ledger of commits. `order` is decoded from the record."""

    order: Order
    record: JobRecord
    ledger: CommitLedger


class Store:
    """A connection to the job store, which it makes or migrates as it opens.

    Every change is one transaction. One that cannot be written raises a StoreError, and gives it to `on_failure` too.
    """

    def __init__(self, path: Path, on_failure: Callable[[StoreError], None] = lambda error: None) -> None:
        self._path = path
        self.directory = path.parent
        self._on_failure = on_failure
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            self._db = sqlite3.connect(path, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot open the job store {path}: {error}") from None
        try:
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise sqlite3.Error(f"it has format {version}, and this ccwf reads up to {VERSION}. Upgrade ccwf.")
            self._db.execute("PRAGMA journal_mode = WAL")
            if version == 0:
                self._db.executescript(_SCHEMA)
            elif version < VERSION:
                migrate(self._db)
            self._db.execute(_PRESENCE)
            self.disabled = {site for (site,) in self._db.execute("SELECT site FROM disabled")}
        except (sqlite3.Error, ProtocolError) as error:
            self._db.close()
            raise ConfigError(f"cannot open the job store {path}: {error}") from None

    def close(self) -> None:
        self._db.close()

    def save(self, job: StoredJob, events: Sequence[Event] = (), *, resumed: bool = False) -> None:
        """Store the job and add these events. They reach the disk together, before this returns."""
        order = job.order
        record = job.record
        with self._transaction(durable=True):
            row = (order.job, order.name, order.bundle, record.status, record.submitted)
            self._db.execute("REPLACE INTO jobs VALUES (?,?,?,?,?,?,?)", (*row, encode(record), encode(job.ledger)))
            if resumed:  # the earlier attempt's end goes, since readers stop at the first JobFinished
                self._db.execute("DELETE FROM events WHERE job = ? AND kind = 'JobFinished'", (order.job,))
            if record.status.finished:
                self._db.execute("DELETE FROM process_keys WHERE job = ?", (order.job,))
            self._insert(order.job, events)

    def append(self, job: str, events: Sequence[Event]) -> None:
        """Add events without waiting for the disk. A power cut may lose them, so nothing may depend on them."""
        with self._transaction(durable=False):
            self._insert(job, events)

    def find(
        self,
        id_prefix: str = "",
        name_prefix: str = "",
        limit: int = -1,
        before: float | None = None,
        statuses: Sequence[Status] = (),
    ) -> list[StoredJob]:
        """The jobs whose id and name begin so, with one of the `statuses` if any are given, newest first.

        `before` is a time of submission, for paging.
        """
        where = "id >= ?1 AND id < ?1 || '~' AND substr(name, 1, length(?2)) = ?2 AND (?3 IS NULL OR submitted < ?3)"
        if statuses:
            where += f" AND status IN ({', '.join(f'?{5 + number}' for number in range(len(statuses)))})"
        values = (id_prefix, name_prefix, before, limit, *statuses)
        return self._jobs(f"{where} ORDER BY submitted DESC LIMIT ?4", *values)

    def unfinished(self) -> list[StoredJob]:
        return self._jobs("status NOT LIKE 'FINISHED:%'")

    def knows(self, job: str) -> bool:
        """Whether a job has this id, or had it and was deleted: an id is never used again."""
        query = "SELECT 1 FROM jobs WHERE id = ?1 UNION SELECT 1 FROM deleted WHERE job = ?1"
        return self._db.execute(query, (job,)).fetchone() is not None

    def uses(self, bundle: str) -> bool:
        """Whether any job has the bundle with this hash."""
        return self._db.execute("SELECT 1 FROM jobs WHERE bundle = ?", (bundle,)).fetchone() is not None

    def events(self, job: str, after: int) -> tuple[list[bytes], int, bool]:
        """A page of the job's encoded events, the `after` of the next page, and whether this page is the last."""
        page: list[bytes] = []
        size = 0
        for seq, body in self._db.execute(
            "SELECT seq, body FROM events WHERE job=? AND seq>? ORDER BY seq", (job, after)
        ):
            if page and size + len(body) > PAGE_BYTES:
                return page, after, False
            page.append(body)
            size += len(body)
            after = seq
        return page, after, True

    def delete(self, job: str, sites: Sequence[str], unsaved: Mapping[str, CheckpointRef] | None = None) -> None:
        """Delete a job and its events, and note that each of its `sites` is yet to be told.

        `unsaved` are the results that no result site has written. A site that holds one of them then keeps it.
        """
        rows = [(job, site, encode(unsaved) if unsaved else None) for site in sites]
        with self._transaction(durable=True):
            self._db.execute("DELETE FROM jobs WHERE id = ?", (job,))
            self._db.execute("DELETE FROM events WHERE job = ?", (job,))
            self._db.executemany("INSERT INTO deleted VALUES (?, ?, 0, ?)", rows)

    def untold(self, site: str) -> list[str]:
        """The deleted jobs of which the site has not heard."""
        return [job for (job,) in self._db.execute("SELECT job FROM deleted WHERE site = ? AND NOT told", (site,))]

    def unsaved(self, job: str) -> dict[str, CheckpointRef]:
        """The results of a deleted job that were only in checkpoints, by name."""
        (stored,) = self._db.execute("SELECT unsaved FROM deleted WHERE job = ?", (job,)).fetchone()
        return decode(stored, dict[str, CheckpointRef]) if stored else {}

    def told(self, site: str, job: str) -> None:
        """Note that the site has heard of the job's deletion."""
        with self._transaction(durable=False):
            self._db.execute("UPDATE deleted SET told = 1 WHERE job = ? AND site = ?", (job, site))

    def process_keys(self) -> list[tuple[str, str, bytes]]:
        """The job, site and public connection key of each job process that may be running."""
        return self._db.execute("SELECT job, site, key FROM process_keys").fetchall()

    def set_process_key(self, job: str, site: str, key: bytes) -> None:
        with self._transaction(durable=False):
            self._db.execute("REPLACE INTO process_keys VALUES (?,?,?)", (job, site, key))

    def set_disabled(self, site: str, disabled: bool) -> None:
        with self._transaction(durable=True):
            self._db.execute(
                "REPLACE INTO disabled VALUES (?)" if disabled else "DELETE FROM disabled WHERE site = ?", (site,)
            )
        if disabled:
            self.disabled.add(site)
        else:
            self.disabled.discard(site)

    def presence(self) -> list[tuple[str, float | None, list[str]]]:
        """Each site that has ever connected, since when it is away unless it was here, and its standby daemons."""
        rows = self._db.execute("SELECT site, away_since, standbys FROM presence")
        return [(site, away_since, decode(standbys, list[str])) for site, away_since, standbys in rows]

    def set_presence(self, site: str, away_since: float | None, standbys: Sequence[str]) -> None:
        with self._transaction(durable=False):
            self._db.execute("REPLACE INTO presence VALUES (?,?,?)", (site, away_since, encode(standbys)))

    def audit(self, who: str, action: str, target: str, outcome: str) -> None:
        row = (time.time(), who, action, escaped(target), escaped(outcome[:500]))
        with self._transaction(durable=False):
            self._db.execute("INSERT INTO audit VALUES (?,?,?,?,?)", row)

    def audit_trail(self, limit: int) -> list[AuditEntry]:
        """The latest `limit` entries, oldest first."""
        rows = self._db.execute("SELECT * FROM audit ORDER BY rowid DESC LIMIT ?", (limit,)).fetchall()
        return [AuditEntry(*row) for row in reversed(rows)]

    def _jobs(self, where: str, *values: object) -> list[StoredJob]:
        jobs = []
        for stored, ledger in self._db.execute(f"SELECT record, ledger FROM jobs WHERE {where}", values):
            record: JobRecord = decode(stored, JobRecord)
            jobs.append(StoredJob(decode(record.signed.statement, Order), record, read_ledger(ledger)))
        return jobs

    def _insert(self, job: str, events: Sequence[Event]) -> None:
        rows = [(job, part.__struct_config__.tag, encode(part)) for event in events for part in in_pieces(event)]
        self._db.executemany("INSERT INTO events (job, kind, body) VALUES (?,?,?)", rows)

    @contextmanager
    def _transaction(self, durable: bool) -> Iterator[None]:
        """Run the block as one transaction. A `durable` one is synced to the disk before the block ends."""
        try:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._db.execute("BEGIN")
            try:
                yield
                self._db.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    self._db.execute("ROLLBACK")
                raise
        except sqlite3.OperationalError as error:
            failure = StoreError(f"cannot write {self._path}: {error}. Running jobs go on once the server can again.")
            self._on_failure(failure)
            raise failure from None
