"""The simulations in a folder, read from their workspaces' job stores while they run or afterwards."""

import fcntl
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from ..errors import Error, JobNotFound
from ..job.files.folder import WORKSPACE_MARKER
from ..job.signed import started_event
from ..job_store.faults import RESTORE
from ..job_store.reading import ReadOnlyStore
from ..job_store.store import STORE
from ..protocol.events import Failure, Status
from ..protocol.requests import JobInfo
from ..report.paths import FILE_NAME
from ..report.workspace_result import KILLED
from ..server.job_status import job_info
from ..trust.credentials import SERVER
from .source import JobSnapshot, NewEvents

DEPTH = 3  # levels of folders in which workspaces are looked for
_WATCHED = (f"{SERVER}/{STORE}", f"{SERVER}/{STORE}-wal", WORKSPACE_MARKER, FILE_NAME)


@dataclass(frozen=True, slots=True)
class _Workspace:
    """What was last read of a workspace. It has neither a `job` nor a `fault` until its simulation has begun."""

    stamp: object
    job: JobSnapshot | None = None
    fault: str = ""


class FolderSource:
    """The `PageSource` of simulations. One that has ended is read again only if its files have changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self.title = self._folder.resolve().name or str(self._folder)
        self._lock = threading.Lock()
        self._workspaces: dict[str, _Workspace] = {}  # by path
        self._paths: dict[str, str] = {}  # by job

    def overview(self) -> None:
        """Look through the folder, for the `jobs` that are asked for next."""
        if not self._folder.is_dir():
            raise Error(f"the folder {self._folder} is gone.")
        with self._lock:
            found = {path: self._read(path) for path in sorted(_workspaces_in(str(self._folder), DEPTH))}
            jobs = [(each.job.info, path) for path, each in reversed(found.items()) if each.job]
            jobs.sort(key=lambda pair: (not pair[0].status.finished, pair[0].attempt))
            self._paths = {job.job_id: path for job, path in jobs}  # of a workspace's copies, the one that went on
            self._workspaces = found

    def jobs(self, statuses: tuple[Status, ...], before: float | None, limit: int) -> list[JobInfo]:
        with self._lock:
            known = [job.info for path in self._paths.values() if (job := self._workspaces[path].job)]
        found = [j for j in known if j.status in statuses and (before is None or j.submit_time < before)]
        return sorted(found, key=lambda job: -job.submit_time)[:limit]

    def job(self, job_id: str) -> JobSnapshot:
        if not (job := self._where_it_was(job_id)):
            self.overview()  # a later run in its workspace may have moved it aside
            job = self._where_it_was(job_id)
        if job is None:
            raise JobNotFound(f"no simulation in {self._folder} has the job {job_id}.")
        return job

    def events(self, job_id: str, after: int) -> NewEvents:
        if (path := self._paths.get(job_id)) is None:
            raise JobNotFound(f"the simulation of job {job_id} has been removed.")
        with closing(ReadOnlyStore(Path(path, SERVER, STORE))) as store:
            return NewEvents(*store.events(job_id, after))

    def origin(self, job: JobInfo) -> str:
        return os.path.relpath(self._paths.get(job.job_id, self._folder), self._folder.parent)

    def unreadable(self) -> list[str]:
        return [each.fault for each in self._workspaces.values() if each.fault]

    def commands(self, job: JobInfo) -> list[tuple[str, str]]:
        workspace = shlex.quote(self._paths.get(job.job_id, "DIR"))
        if not job.status.finished:
            return [("end its training at the next commit", f"ccwf stop {workspace}")]
        resume = ("go on from its last commit", f"ccwf simulate JOB -w {workspace} --resume")
        return [resume] if job.error else []

    def site_command(self, site: str, org: str, verb: str) -> str:
        return ""

    def close(self) -> None:
        """Nothing stays open, since a simulation may move or remove its workspace."""

    def _where_it_was(self, job_id: str) -> JobSnapshot | None:
        with self._lock:
            if (path := self._paths.get(job_id)) is None:
                return None
            self._workspaces[path] = workspace = self._read(path)
        return workspace.job if workspace.job and workspace.job.info.job_id == job_id else None

    def _read(self, path: str) -> _Workspace:
        stamp = tuple(_stamp(f"{path}/{name}") for name in _WATCHED)
        known = self._workspaces.get(path)
        if known and known.stamp == stamp and known.job and known.job.info.status.finished:
            return known
        try:
            return _Workspace(stamp, _job_in(Path(path), stamp) if stamp[0] else None)
        except (Error, OSError) as error:
            is_changing = known is None or known.stamp != stamp  # it may be half made, or on its way aside
            fault = str(error).replace(RESTORE, "It is damaged.")  # that advice is for a server's admin
            return _Workspace(stamp, fault="" if is_changing else fault)


def _job_in(workspace: Path, stamp: object) -> JobSnapshot | None:
    def read() -> JobSnapshot | None:
        with closing(ReadOnlyStore(workspace / SERVER / STORE)) as store:
            for job in store.find(limit=1):
                return JobSnapshot(job_info(job, {}, {}), started_event(job.order), (job.order.job, job.order.attempt))
        return None

    job = read()
    if job is None or (not job.info.status.finished and _is_running(workspace)):
        return job
    if not job.info.status.finished and (job := read()) is None:  # it may have ended since it was read
        return None
    info = job.info
    if not info.status.finished:
        failure = Failure(Status.ABNORMAL, KILLED, workflow=info.workflow)
        info = structs.replace(info, status=failure.status, error=failure)
    return JobSnapshot(info, job.started, (job.history, stamp), workspace)


def _is_running(workspace: Path) -> bool:
    """Whether a simulation holds the workspace's lock. If none does, it is not tried again until the files change."""
    with (workspace / WORKSPACE_MARKER).open("rb") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _workspaces_in(folder: str, depth: int, within_workspace: bool = False) -> Iterator[str]:
    """The folder if it is a workspace, and those below it. A workspace may hold its own earlier runs."""
    is_workspace = _stamp(f"{folder}/{WORKSPACE_MARKER}") is not None
    if is_workspace:
        yield folder
    if not depth or within_workspace or (is_workspace and depth < DEPTH):
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # a link may lead in a circle, or through a folder that is not ours
                if not entry.name.startswith(".") and entry.is_dir() and not _is_alias(entry):
                    yield from _workspaces_in(entry.path, depth - 1, is_workspace)


def _is_alias(entry: os.DirEntry[str]) -> bool:
    """Whether it is a link such as `latest`, to its own folder or one in that. The target is read by its real name."""
    if not entry.is_symlink():
        return False
    link = Path(entry.path)
    return link.parent.resolve() in (link.resolve(), link.resolve().parent)


def _stamp(path: str) -> tuple[int, int, int] | None:
    """What tells that a file has changed, or None if it is not there."""
    try:
        facts = os.stat(path)  # noqa: PTH116 (a Path costs more than the call, and there may be thousands)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns
