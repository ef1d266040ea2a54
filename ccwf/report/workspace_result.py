"""The result of a simulation whose result.json is missing, damaged or out of date, rebuilt from its job store."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..disk import move_aside
from ..errors import Error
from ..job.folder import WORKSPACE_MARKER
from ..job_store.store import STORE, Store, StoredJob
from ..logs import log
from ..protocol.events import Event, Status
from ..protocol.pieces import EventReader
from ..trust.credentials import SERVER
from .html.page import leave_report
from .recorder import document_of, write_result
from .result import FILE_NAME, JobResult, result_from
from .workspace_models import models_in

ATTEMPTS = 100  # to read a checkpoint before the next round's has replaced it
KILLED = "the simulation was killed"


def current_result(workspace: Path, written: JobResult | None) -> JobResult:
    """`written` is what result.json holds. Unless a simulation is running, that file is brought up to date."""
    try:
        with _locked(workspace / SERVER, fcntl.LOCK_EX):  # callers of this take turns
            job = _job_in(workspace)
            if written is not None and job.record.status.finished and _tells_of(written, job, job.record.status):
                return written
            with _locked(workspace / WORKSPACE_MARKER, fcntl.LOCK_EX | fcntl.LOCK_NB) as idle:
                return _of_ended(workspace, written) if idle else _of_running(workspace)
    except (Error, OSError, sqlite3.Error) as error:
        if written is None:
            raise Error(f"{workspace / FILE_NAME} is missing or damaged, and cannot be rebuilt: {error}") from None
        return written  # as in a workspace that is read-only


def _of_running(workspace: Path) -> JobResult:
    for _ in range(ATTEMPTS):
        job = _job_in(workspace)
        models = models_in(workspace, job, running=True)
        if all(model["sha256"] for model in models.values() if model) or _job_in(workspace).ledger == job.ledger:
            break
    return result_from(
        story_of(workspace, job.order.job) | {"models": models, "status": str(job.record.status)}, workspace
    )


def _of_ended(workspace: Path, written: JobResult | None) -> JobResult:
    job = _job_in(workspace)
    killed = not job.record.status.finished
    if written is not None and killed and _tells_of(written, job, Status.ABNORMAL):
        return written
    document: dict[str, Any] = story_of(workspace, job.order.job) | {"models": models_in(workspace, job)}
    if killed:
        document["status"] = str(Status.ABNORMAL)
        document["error"] = {"site": None, "workflow": job.record.workflow, "round": None, "message": KILLED}
    if written is None and (path := workspace / FILE_NAME).exists():
        log.warning("%s was damaged, and is rebuilt. It is kept as %s.", path, move_aside(path, "damaged").name)
    write_result(document, workspace)
    leave_report(document, workspace)
    return result_from(document, workspace)


def _tells_of(result: JobResult, job: StoredJob, status: Status) -> bool:
    """Whether the result is that of the job's latest attempt, and has its models. Release 0.1.0 left those out."""
    resumes = sum(event["kind"] == "resumed" for event in result.events)
    has_models = all((result.models.get(which) or {}).get("sha256") for which in job.ledger.models())
    return (result.job_id, result.status, resumes) == (job.order.job, status, job.order.attempt) and has_models


def _job_in(workspace: Path) -> StoredJob:
    with closing(Store(workspace / SERVER / STORE)) as store:
        jobs = store.find()
    if not jobs:
        raise Error("the simulation has not begun its job")
    return jobs[0]


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[bool]:
    """Yields whether the lock was taken."""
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


def story_of(workspace: Path, job: str) -> dict[str, Any]:
    """The job's result as the server knows it."""
    return document_of(_events(workspace, job))


def _events(workspace: Path, job: str) -> Iterator[Event]:
    reader = EventReader()
    after = 0
    whole = False
    with closing(Store(workspace / SERVER / STORE)) as store:
        while not whole:
            events, after, whole = store.events(job, after)
            yield from reader.read(events)
