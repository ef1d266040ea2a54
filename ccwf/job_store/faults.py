"""Telling a damaged job store from one that cannot be used for now."""

import sqlite3

from ..errors import ProtocolError

RESTORE = "It is damaged: restore a backup. Without one, move it aside, and the server begins a new one."


def is_damage(error: Exception) -> bool:
    if isinstance(error, ProtocolError | UnicodeError):  # from a value that was read
        return True
    # SQLITE_ERROR is that of a missing table. Python's own errors have no code, as for text that is not UTF-8.
    codes = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, None)
    return type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError) and _code_of(error) in codes


def may_pass(error: Exception) -> bool:
    """Whether the cause is a full disk or the like. SQLite reports some of those only as errors of input and output."""
    return _code_of(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


def require_intact(database: sqlite3.Connection) -> None:
    """Read every page, and raise an error of SQLite's if any is damaged."""
    (finding,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    if finding != "ok":
        raise sqlite3.DatabaseError(f"database disk image is malformed ({finding.splitlines()[-1]})")


def _code_of(error: Exception) -> int | None:
    code: int | None = getattr(error, "sqlite_errorcode", None)
    return None if code is None else code & 0xFF  # without the detail of an extended code
