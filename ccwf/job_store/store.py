"""The server's SQLite database: jobs, their events (rounds among them), and the audit trail. It holds no weights."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from ..codec import decode, encode
from ..errors import ConfigError, Error, ProtocolError, escaped
from ..logs import log
from ..protocol.events import Event, Status
from ..protocol.messages import CheckpointRef
from ..protocol.order import Order
from ..protocol.pieces import in_pieces
from ..protocol.requests import AuditEntry, Forget, Recall
from ..supervision.commit_ledger import CommitLedger
from ..trust.certificates import Signed, Signer
from .faults import RESTORE, is_damage, may_pass, require_intact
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
_Unsaved = dict[str, CheckpointRef]
# What the server has seen of the sites. No job depends on it, so a store of any format gets it empty.
_PRESENCE = "CREATE TABLE IF NOT EXISTS presence (site TEXT PRIMARY KEY, away_since REAL, standbys BLOB NOT NULL)"


class StoreError(Error):
    """A use of the job store that failed. The server then stops, since it may act only on what it has stored."""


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
    committed: float | None = None
    """When it last committed a round, or when this attempt started if that is later."""
    aborted: str | None = None
    """The reason for an abort. It is set as soon as the abort is asked for, so that a restart does not undo that."""
    quorum: int | None = None
    """How many sites it takes to start, if a resume has made that differ from the order's."""
    is_behind_sites: bool = False
    """Whether the sites have shown commits that the store has lost, so that the ledger is good only for its models."""


class StoredJob(Struct):
    """A job as the store holds it: its record and its ledger of commits. `order` is decoded from the record."""

    order: Order
    record: JobRecord
    ledger: CommitLedger

    @property
    def quorum(self) -> int:
        """How many of the job's sites it takes to start."""
        return self.record.quorum or self.order.quorum

    def order_to_schedule(self) -> Order:
        """The order with that quorum. It is not the signed one."""
        return self.order if self.quorum == self.order.quorum else structs.replace(self.order, quorum=self.quorum)


class Store:
    """A connection to the job store, which it makes or migrates as it opens.

    Every change is one transaction. What cannot be written or read raises a StoreError, which `on_failure` gets too.
    `before_making` is called if the file holds no store yet.
    """

    def __init__(
        self,
        path: Path,
        on_failure: Callable[[StoreError], None] = lambda error: None,
        before_making: Callable[[], None] = lambda: None,
    ) -> None:
        self._path = path
        self.directory = path.parent
        self._on_failure = on_failure
        self._damaged_jobs: set[str] = set()  # those that the log has named
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            self._db = sqlite3.connect(path, isolation_level=None)
        except (OSError, sqlite3.Error) as error:
            raise self._unopened(error) from None
        try:
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise sqlite3.Error(f"it has format {version}, and this ccwf reads up to {VERSION}. Upgrade ccwf.")
            if version == 0:
                before_making()
            self._db.execute("PRAGMA journal_mode = WAL")
            if version == 0:
                self._db.executescript(_SCHEMA)
            elif version < VERSION:
                migrate(self._db)
            self._db.execute(_PRESENCE)
            self.disabled = {site for (site,) in self._db.execute("SELECT site FROM disabled")}
        except (sqlite3.Error, ProtocolError, UnicodeError) as error:
            self._db.close()
            raise self._unopened(error) from None
        except BaseException:
            self._db.close()
            raise

    def check(self) -> None:
        """Read every page, and raise a ConfigError if any is damaged."""
        try:
            require_intact(self._db)
        except (sqlite3.Error, UnicodeError) as error:
            raise self._unopened(error) from None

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
        jobs = self._jobs(f"{where} ORDER BY submitted DESC LIMIT ?4", *values)
        if id_prefix and not jobs and (job := next((j for j in self._damaged_jobs if j.startswith(id_prefix)), None)):
            raise Error(f"the entry of job {job} is damaged in {STORE}. Restore the server from a backup.")
        return jobs

    def ids(self, bundle: str | None = None) -> list[str]:
        """The ids of all jobs, or of those that have the bundle with this hash."""
        return [job for (job,) in self._rows("SELECT id FROM jobs WHERE ?1 IS NULL OR bundle = ?1", bundle)]

    def unfinished(self) -> list[StoredJob]:
        return self._jobs("status NOT LIKE 'FINISHED:%'")

    def last_ended_as(self, statuses: Sequence[Status], limit: int) -> list[StoredJob]:
        """The jobs with one of these statuses, the last that was stored first."""
        marks = ",".join("?" * len(statuses))
        return self._jobs(f"status IN ({marks}) ORDER BY rowid DESC LIMIT ?", *statuses, limit)

    def knows(self, job: str) -> bool:
        """Whether a job has this id, or had it and was deleted: an id is never used again."""
        query = "SELECT 1 FROM jobs WHERE id = ?1 UNION SELECT 1 FROM deleted WHERE job = ?1"
        return any(self._rows(query, job))

    def uses(self, bundle: str) -> bool:
        """Whether any job has the bundle with this hash."""
        return any(self._rows("SELECT 1 FROM jobs WHERE bundle = ?", bundle))

    def events(self, job: str, after: int) -> tuple[list[bytes], int, bool]:
        """A page of the job's encoded events, the `after` of the next page, and whether this page is the last."""
        page: list[bytes] = []
        size = 0
        for seq, body in self._rows("SELECT seq, body FROM events WHERE job=? AND seq>? ORDER BY seq", job, after):
            if page and size + len(body) > PAGE_BYTES:
                return page, after, False
            page.append(body)
            size += len(body)
            after = seq
        return page, after, True

    def delete(self, job: str, sites: Sequence[str], request: Forget | None = None) -> None:
        """Delete a job and its events, and note that each of its `sites` is yet to be told, with that request."""
        stored = encode((request.unsaved, request.known)) if request else None
        rows = [(job, site, stored) for site in sites]
        with self._transaction(durable=True):
            self._db.execute("DELETE FROM jobs WHERE id = ?", (job,))
            self._db.execute("DELETE FROM events WHERE job = ?", (job,))
            self._db.executemany("INSERT INTO deleted VALUES (?, ?, 0, ?)", rows)

    def untold(self, site: str) -> list[str]:
        """The deleted jobs of which the site has not heard."""
        return [job for (job,) in self._rows("SELECT job FROM deleted WHERE site = ? AND NOT told", site)]

    def deletion(self, job: str) -> Forget:
        """What the sites of a deleted job are told. An entry of format 2 has only the unsaved models."""
        (stored,) = next(self._rows("SELECT unsaved FROM deleted WHERE job = ?", job))
        entry = decode(stored, _Unsaved | tuple[_Unsaved, Recall | None]) if stored else {}
        return Forget(job, entry) if isinstance(entry, dict) else Forget(job, *entry)

    def told(self, site: str, job: str) -> None:
        """Note that the site has heard of the job's deletion."""
        with self._transaction(durable=False):
            self._db.execute("UPDATE deleted SET told = 1 WHERE job = ? AND site = ?", (job, site))

    def process_keys(self) -> list[tuple[str, str, bytes]]:
        """The job, site and public connection key of each job process that may be running."""
        return list(self._rows("SELECT job, site, key FROM process_keys"))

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
        rows = self._rows("SELECT site, away_since, standbys FROM presence")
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
        rows = list(self._rows("SELECT * FROM audit ORDER BY rowid DESC LIMIT ?", limit))
        return [AuditEntry(*row) for row in reversed(rows)]

    def _jobs(self, where: str, *values: object) -> list[StoredJob]:
        """A job whose entry is damaged is named in the log and left out, so that it costs no other."""
        jobs = []
        for job, stored, ledger in self._rows(f"SELECT id, record, ledger FROM jobs WHERE {where}", *values):
            try:
                record: JobRecord = decode(stored, JobRecord)
                jobs.append(StoredJob(decode(record.signed.statement, Order), record, read_ledger(ledger)))
            except (ProtocolError, TypeError):
                self._note_damaged(job)
        return jobs

    def _note_damaged(self, job: str) -> None:
        if job not in self._damaged_jobs:
            self._damaged_jobs.add(job)
            log.error("the entry of job %s is damaged in %s. Restore a backup to get it back.", job, self._path)

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        with self._reporting("read"):
            yield from iter(self._db.execute(query, values).fetchone, None)

    def _insert(self, job: str, events: Sequence[Event]) -> None:
        rows = [(job, part.__struct_config__.tag, encode(part)) for event in events for part in in_pieces(event)]
        self._db.executemany("INSERT INTO events (job, kind, body) VALUES (?,?,?)", rows)

    @contextmanager
    def _transaction(self, durable: bool) -> Iterator[None]:
        """Run the block as one transaction. A `durable` one is synced to the disk before the block ends."""
        with self._reporting("write"):
            self._db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._db.execute("BEGIN")
            try:
                yield
                self._db.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    self._db.execute("ROLLBACK")
                raise

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if not (is_damage(error) or isinstance(error, sqlite3.OperationalError)):
                raise
            advice = RESTORE if is_damage(error) else "Running jobs go on once the server can again."
            failure = StoreError(f"cannot {action} {self._path}: {escaped(str(error))}. {advice}")
            self._on_failure(failure)
            raise failure from None

    def _unopened(self, error: Exception) -> Error:
        """The error for a store that cannot be opened. It is a ConfigError only if trying again is of no use."""
        message = f"cannot open the job store {self._path}: {escaped(str(error))}"
        if may_pass(error):
            return StoreError(f"{message}. See that its disk has room.")
        return ConfigError(f"{message}. {RESTORE}" if is_damage(error) else message)
