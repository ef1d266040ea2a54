"""A simulation's result, made from the job store in its workspace.

A simulation writes it so when it ends. `JobResult.load` does the same if result.json is missing, damaged or out of
date, as it is while the simulation runs and after it was killed.
"""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from ..disk import move_aside
from ..errors import Error
from ..job.files.folder import WORKSPACE_MARKER
from ..job_store.opening import open_workspace_store
from ..job_store.store import STORE, Store, StoredJob
from ..logs import log
from ..protocol.events import Event, Status
from ..protocol.pieces import EventReader
from ..trust.credentials import SERVER
from .html.page import leave_report
from .paths import FILE_NAME
from .recorder import document_of, enter_results, entry_of
from .result_file import write_result
from .schema import ErrorEntry
from .workspace_models import results_in

ATTEMPTS = 100  # to read a checkpoint before the next round's has replaced it
KILLED = "the simulation was killed"


def story_of(workspace: Path, job: str) -> dict[str, Any]:
    """The job's result as its stored events give it. For its models, see `results_in`."""
    return document_of(stored_events(workspace, job))


def current_document(workspace: Path, written: dict[str, Any] | None) -> dict[str, Any]:
    """The workspace's result now. Unless a simulation is running, result.json is brought up to date.

    `written` is what that file holds, or None if it is missing or damaged.
    """
    try:
        with _locked(workspace / SERVER, fcntl.LOCK_EX):  # callers of this take turns
            job = _job_in(workspace)
            if written is not None and job.record.status.finished and _is_current(written, job, job.record.status):
                return written
            with _locked(workspace / WORKSPACE_MARKER, fcntl.LOCK_EX | fcntl.LOCK_NB) as idle:  # a simulation holds it
                return _result_of_ended(workspace, written) if idle else _result_of_running(workspace)
    except (Error, OSError, sqlite3.Error) as error:
        if written is None:
            raise Error(f"{workspace / FILE_NAME} is missing or damaged, and cannot be rebuilt: {error}") from None
        return written  # as in a workspace that is read-only


def _result_of_running(workspace: Path) -> dict[str, Any]:
    for _ in range(ATTEMPTS):
        job = _job_in(workspace)
        files = results_in(workspace, job, running=True)
        all_written = all(file.sha256 for file in files.values())
        if all_written or _job_in(workspace).ledger == job.ledger:  # else the job has gone on to other checkpoints
            break
    document = story_of(workspace, job.order.job)
    enter_results(document, files)
    return document | {"status": str(job.record.status)}


def _result_of_ended(workspace: Path, written: dict[str, Any] | None) -> dict[str, Any]:
    job = _job_in(workspace)
    killed = not job.record.status.finished
    if written is not None and killed and _is_current(written, job, Status.ABNORMAL):
        return written
    document = story_of(workspace, job.order.job)
    enter_results(document, results_in(workspace, job))
    if killed:
        document["status"] = str(Status.ABNORMAL)
        document["error"] = to_builtins(ErrorEntry(workflow=job.record.workflow, message=KILLED))
    if written is None and (path := workspace / FILE_NAME).exists():
        log.warning("%s was damaged, and is rebuilt. It is kept as %s.", path, move_aside(path, "damaged").name)
    write_result(document, workspace)
    leave_report(document, workspace)
    return document


def _is_current(document: dict[str, Any], job: StoredJob, status: Status) -> bool:
    """Whether the result is that of the job's latest attempt, with that status, and has the job's models.

    Release 0.1.0 left out the models of a job that did not complete.
    """
    resumes = sum(event["kind"] == "resumed" for event in document["events"])
    has_models = all(entry_of(document, name).get("sha256") for name in job.ledger.models())
    same_attempt = document["job_id"] == job.order.job and resumes == job.order.attempt
    return same_attempt and document["status"] == status and has_models


def _job_in(workspace: Path) -> StoredJob:
    jobs = []
    if store := open_workspace_store(workspace / SERVER):
        with closing(store):
            jobs = store.find()
    if not jobs:
        raise Error("the simulation has not begun its job")
    return jobs[0]


def stored_events(workspace: Path, job: str) -> Iterator[Event]:
    reader = EventReader()
    after = 0
    whole = False
    with closing(Store(workspace / SERVER / STORE)) as store:
        while not whole:
            events, after, whole = store.events(job, after)
            yield from reader.read(events)


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[bool]:
    """Lock a file or folder with `flock`, and yield whether the lock was taken."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, operation)
            taken = True
        except BlockingIOError:
            taken = False
        yield taken
    finally:
        os.close(descriptor)
