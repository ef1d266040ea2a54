"""Bringing a job store of format 1, which release 0.1.0 wrote, to format 2."""

import sqlite3

from msgspec import Struct, structs

from ..codec import decode, encode
from ..protocol.order import Order
from ..supervision.commit_ledger import CommitLedger
from ..trust.certificates import Signed


class _Format1Record(Struct):
    """As much of a job's record as this needs."""

    signed: Signed


def migrate_to_2(db: sqlite3.Connection) -> None:
    """All or nothing. Each model gains its round, and a job that did not complete gains its latest models."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        if db.execute("PRAGMA user_version").fetchone()[0] != 1:  # another process has just done it
            return
        db.execute("ALTER TABLE deleted ADD COLUMN unsaved BLOB")
        for (job,) in db.execute("SELECT id FROM jobs").fetchall():
            record, stored = db.execute("SELECT record, ledger FROM jobs WHERE id = ?", (job,)).fetchone()
            ledger: CommitLedger = decode(stored, CommitLedger)
            _complete(ledger, decode(decode(record, _Format1Record).signed.statement, Order))
            db.execute("UPDATE jobs SET ledger = ? WHERE id = ?", (encode(ledger), job))
            if ledger.outcome is not None:
                query = "UPDATE events SET body = ? WHERE job = ? AND kind = 'JobFinished'"
                db.execute(query, (encode(ledger.outcome), job))
        db.execute("PRAGMA user_version = 2")


def _complete(ledger: CommitLedger, order: Order) -> None:
    if ledger.trained:
        ledger.keepers = order.sites  # it was not stored, and each site knows whether it is one
    else:
        for which, kept in (("last", ledger.last), ("best", ledger.best)):
            if kept is not None and which in ledger.files:
                ledger.files[which] = structs.replace(ledger.files[which], round=kept.round)
    if ledger.outcome is not None:
        ledger.outcome = structs.replace(ledger.outcome, models=ledger.models())
