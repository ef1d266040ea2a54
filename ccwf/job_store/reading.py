"""Reading a job store that another process may be writing."""

import sqlite3
from pathlib import Path

from ..errors import Error
from .migration import VERSION
from .store import Store


class ReadOnlyStore(Store):
    """A store of any format, opened for `find` and `events`. It is not migrated, and cannot be written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.directory = path.parent
        self._on_failure = lambda error: None
        self._damaged_jobs = set()
        # A store without a write-ahead log has no writer. SQLite would make a log for a reader, and leave it behind.
        mode = "mode=ro" if path.with_name(f"{path.name}-wal").exists() else "immutable=1"
        try:
            self._db = sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True, isolation_level=None)
        except sqlite3.Error as error:
            raise self._unopened(error) from None
        try:
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise sqlite3.Error(f"it has format {version}, and this ccwf reads up to {VERSION}. Upgrade ccwf.")
            self._db.execute("SELECT 1 FROM jobs LIMIT 0")  # reads the schema, which may be damaged
        except (sqlite3.Error, UnicodeError) as error:
            self._db.close()
            raise self._unopened(error) from None

    def _note_damaged(self, job: str) -> None:
        """Raise in place of logging, since a reader that opens the store each second would fill its log."""
        raise Error(f"the entry of its job is damaged in {self._path}.")
