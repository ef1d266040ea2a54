"""Bringing a job store of an earlier format to the present one.

| format | differs from the one before in that |
|---|---|
| 1 | release 0.1.0 wrote it |
| 2 | each model has its round, a job that did not complete has its latest models, and `deleted` has `unsaved` |
| 3 | a ledger holds its results as one map, in place of the fields `last` and `best`; and how its workflows ended |
"""

import sqlite3

from msgspec import Struct, structs

from ..codec import decode, encode
from ..errors import ProtocolError
from ..protocol.events import JobFinished, ModelFile
from ..protocol.messages import CheckpointRef, StateSaved
from ..protocol.order import Order
from ..supervision.commit_ledger import CommitLedger
from ..trust.certificates import Signed

VERSION = 3


class _Format1Record(Struct):
    """The part of a job's record that the migration reads."""

    signed: Signed


class _Format2Ledger(Struct, kw_only=True, forbid_unknown_fields=True):
    """A ledger as formats 1 and 2 stored it. Format 1 lacks some of the fields."""

    epoch: int = 0
    workflow: int = 0
    view: int = 0
    line: dict[int, int] = {}
    checkpoint: CheckpointRef | None = None
    begun: bool = False
    final: bool = False
    trained: bool = False
    last: CheckpointRef | None = None
    best: CheckpointRef | None = None
    pinned: list[CheckpointRef] = []
    finals: list[CheckpointRef] = []
    lent: list[CheckpointRef] = []
    keepers: tuple[str, ...] = ()
    files: dict[str, ModelFile] = {}
    restarts: dict[str, int] = {}
    processes: dict[str, bytes] = {}
    states: dict[str, list[StateSaved]] = {}
    outcome: JobFinished | None = None

    def upgraded(self) -> CommitLedger:
        models = {"last": self.last, "best": self.best}
        results = {name: checkpoint for name, checkpoint in models.items() if checkpoint is not None}
        return CommitLedger(
            epoch=self.epoch,
            workflow=self.workflow,
            view=self.view,
            line=self.line,
            checkpoint=self.checkpoint,
            begun=self.begun,
            final=self.final,
            results=results,
            produced=tuple(results) if self.trained else (),
            result_sites=self.keepers,
            files=self.files,
            kept_for_view=self.pinned,
            kept_for_downloads=self.lent,
            kept_from_earlier=self.finals,
            restarts=self.restarts,
            processes=self.processes,
            states=self.states,
            outcome=self.outcome,
        )


def read_ledger(stored: bytes) -> CommitLedger:
    """A stored ledger of any format. Each layout refuses the other's fields, so neither is taken for the other.

    A backup reads a store without migrating it. And a simulation that ran on through an upgrade of ccwf goes on
    writing its own format, even after `JobResult.load` has migrated its store.
    """
    try:
        ledger: CommitLedger = decode(stored, CommitLedger)
    except ProtocolError:
        ledger = decode(stored, _Format2Ledger).upgraded()
    return ledger


def migrate(db: sqlite3.Connection) -> None:
    """Raise the store's format to VERSION, in one transaction."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version >= VERSION:  # another process has just done it
            return
        if version == 1:
            db.execute("ALTER TABLE deleted ADD COLUMN unsaved BLOB")
        for (job,) in db.execute("SELECT id FROM jobs").fetchall():
            record, stored = db.execute("SELECT record, ledger FROM jobs WHERE id = ?", (job,)).fetchone()
            ledger = read_ledger(stored)
            if version == 1:
                _complete_format_1(ledger, decode(decode(record, _Format1Record).signed.statement, Order))
                if ledger.outcome is not None:
                    query = "UPDATE events SET body = ? WHERE job = ? AND kind = 'JobFinished'"
                    db.execute(query, (encode(ledger.outcome), job))
            db.execute("UPDATE jobs SET ledger = ? WHERE id = ?", (encode(ledger), job))
        db.execute(f"PRAGMA user_version = {VERSION}")


def _complete_format_1(ledger: CommitLedger, order: Order) -> None:
    """Give each model its round, and give a job that did not complete its latest models."""
    if ledger.produced:
        ledger.result_sites = order.sites  # they were not stored, and each site knows whether it is one
    else:
        for name, checkpoint in ledger.results.items():
            if name in ledger.files:
                ledger.files[name] = structs.replace(ledger.files[name], round=checkpoint.round)
    if ledger.outcome is not None:
        ledger.outcome = structs.replace(ledger.outcome, models=ledger.models())
