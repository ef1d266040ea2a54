"""`ccwf.connect`, and the `Admin` that it returns."""

import math
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import msgspec
from msgspec import structs

from ..console.text import printable
from ..job.overrides import from_values
from ..kit.kit import expiry_warning, open_kit
from ..logs import log
from ..options import called_from_python
from ..protocol import requests as r
from ..protocol.events import Event, Logged, Notice, SiteActive
from ..report.recorder import Recorder, document_of
from ..report.result import JobResult, result_from
from ..trust.credentials import SERVER
from . import jobs
from .arguments import as_count, as_name, as_names, as_path, as_seconds, as_statuses, wrong
from .check_links import check_links
from .clone import clone
from .connection import Connection
from .download import download
from .submit import PreparedJob, resume

Where: TypeAlias = str | os.PathLike[str]
_BRIEF = ("job_id", "job_name", "status", "submit_time", "duration")  # the keys of a job unless `detailed`


def connect(kit: Where, *, timeout: float | None = 5) -> "Admin":
    """Connect with an admin's kit. A request fails once the server has been out of reach for `timeout` seconds."""
    opened = open_kit(as_path("kit", kit), "admin")
    if warning := expiry_warning(opened.identity, time.time()):
        warnings.warn(warning, stacklevel=2)
    connection = Connection(opened, as_seconds("timeout", timeout))
    try:
        jobs.overview(connection)
    except BaseException:
        connection.close()
        raise
    return Admin(connection)


class Admin:
    """An admin's access to a server, made by `connect`. Wherever a job's id is taken, its beginning will do."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    @called_from_python()
    def submit_job(
        self, folder: Where, overrides: Mapping[str, Any] | None = None, *, start_from: str | None = None
    ) -> str:
        """Check, sign and upload a job, and return its id without waiting for it to run.

        With `start_from` it starts from that job's `last` model, or as `JOB:best` from its best.
        """
        start = None if start_from is None else as_name("start_from", start_from)
        job = PreparedJob.prepare(as_path("folder", folder), _as_overrides(overrides))
        return job.submit(self._connection, lambda message: warnings.warn(printable(message), stacklevel=5), start)

    @called_from_python()
    def clone_job(self, job_id: str, overrides: Mapping[str, Any] | None = None) -> str:
        """Submit the same code, sites and settings, but for `overrides`, as a new job of this admin's."""
        changes = _as_overrides(overrides)
        return clone(self._connection, job_id, changes, lambda note: warnings.warn(printable(note), stacklevel=5))

    @called_from_python()
    def resume_job(self, job_id: str, overrides: Mapping[str, Any] | None = None) -> str:
        """Go on with a job that has ended, from its last committed round and under the same id.

        `overrides` may change how long it trains and waits, as `{"swarm.num_rounds": 50}` does.
        """
        return resume(self._connection, job_id, _as_overrides(overrides))

    def stop_job(self, job_id: str) -> None:
        """End the job's training at its next commit, without waiting for that. The job then goes on and completes."""
        self._connection.ask(r.StopTraining(jobs.find(self._connection, job_id).job_id))

    def abort_job(self, job_id: str) -> None:
        """End a queued or running job, and wait up to 30 s until it has ended."""
        jobs.abort(self._connection, job_id)

    def delete_job(self, job_id: str | Collection[str]) -> None:
        """Remove one finished job or several from the server, and their checkpoints from the sites.

        The sites' models, files and logs stay.
        """
        jobs.delete_all(self._connection, jobs.to_delete(self._connection, as_names("job_id", job_id)))

    def list_jobs(
        self,
        detailed: bool = False,
        limit: int | None = None,
        id_prefix: str | None = None,
        name_prefix: str | None = None,
        reverse: bool = False,
        status: str | Collection[str] | None = None,
    ) -> list[dict[str, Any]]:
        """The newest `limit` jobs, oldest first unless `reverse`. `status` may also be FINISHED or FAILED."""
        found = jobs.newest(
            self._connection,
            "" if name_prefix is None else as_name("name_prefix", name_prefix),
            "" if id_prefix is None else as_name("id_prefix", id_prefix),
            math.inf if limit is None else min(as_count("limit", limit), 2**53),
            () if status is None else as_statuses("status", status),
        )
        metas = map(jobs.meta, found if reverse else reversed(found))
        return [meta if detailed else {key: meta[key] for key in _BRIEF} for meta in metas]

    def get_job_meta(self, job_id: str) -> dict[str, Any]:
        return jobs.meta(jobs.find(self._connection, job_id))

    def get_job_status(self, job_id: str) -> str:
        return str(jobs.find(self._connection, job_id).status)

    def follow(self, job_id: str, timeout: float | None = None) -> Iterator[Event]:
        """The job's events, from its first to `JobFinished`. It outlasts a restart of the server."""
        seconds = as_seconds("timeout", timeout)
        return self._events(self._job_to_wait_for(job_id), seconds)

    def wait_for_job(self, job_id: str, timeout: float | None = None) -> JobResult:
        """Wait for the job's result, even if the job fails. `download_job_result` fetches its models."""
        return result_from(document_of(self.follow(job_id, timeout)))

    def monitor_job(
        self, job_id: str, timeout: float | None = None, cb: Callable[..., bool | None] | None = None
    ) -> JobResult | None:
        """Wait as `wait_for_job` does, and call `cb(admin, job_id, meta)` as the job moves.

        If `cb` returns False, the wait ends and this returns None.
        """
        if cb is not None and not callable(cb):
            raise wrong("cb", "a function", cb)
        seconds = as_seconds("timeout", timeout)
        job = self._job_to_wait_for(job_id)
        until = time.monotonic() + seconds
        recorder = Recorder()
        told: r.JobInfo | None = None  # the job as `cb` last saw it
        for event in self._events(job, seconds):
            recorder.add(event)
            if cb is None or isinstance(event, Logged | SiteActive) or (told and told.status.finished):
                continue
            try:
                info = jobs.find(self._connection, job, patient=True, until=until)
            except TimeoutError:
                raise jobs.timed_out(job, seconds) from None
            if told is None or (info.status, info.workflow, info.round) != (told.status, told.workflow, told.round):
                if cb(self, job, jobs.meta(info)) is False:
                    return None
                told = info
        return result_from(recorder.document())

    def _job_to_wait_for(self, job_id: str) -> str:
        """Return the job's whole id. If it is queued, log why, since an approval may take days."""
        info = jobs.find(self._connection, job_id)
        if info.waiting_for:
            log.warning("%s", printable(f"job {info.job_id} {jobs.waiting(info.waiting_for)}."), job=info.job_id)
        return info.job_id

    def _events(self, job: str, seconds: float) -> Iterator[Event]:
        """The job's events. A wait for sites is logged, since it may take days and `wait_for_job` shows no event."""

        def warn(notice: Notice) -> None:
            cause = f"{notice.site}: {notice.detail}" if notice.site else notice.detail
            log.warning("%s", printable(f"job {job} waits for sites: {cause}."), job=job)

        return jobs.events(self._connection, job, seconds, on_wait=warn)

    def download_job_result(self, job_id: str, destination: Where | None = None, *, files: bool = False) -> JobResult:
        """Write result.json, the latest `models/` and `outputs/`, and `job-code/`. What is missing gives a warning.

        With `files`, what each site has written with `ctx.output` goes to `files/<site>/`.
        """
        directory = None if destination is None else as_path("destination", destination)
        downloaded = download(self._connection, job_id, directory, with_files=bool(files))
        for note in downloaded.notes():
            warnings.warn(printable(note), stacklevel=2)
        return downloaded.result

    def get_job_logs(self, job_id: str, target: str = SERVER) -> str:
        """The last MiB of the job's log at the server or a site: a JSON object per line."""
        text: str = self._connection.ask(r.GetLog(as_name("target", target), as_name("job_id", job_id)))
        return text

    def get_system_info(self) -> dict[str, Any]:
        """The server, its open jobs, and each site with its round, action and last report."""
        overview = jobs.overview(self._connection, with_jobs=True)
        info: dict[str, Any] = msgspec.to_builtins(overview)
        return info | {"jobs": [jobs.meta(job) for job in overview.jobs]}

    def get_connected_client_list(self) -> list[str]:
        return [site.name for site in jobs.overview(self._connection).sites if site.state == "connected"]

    def get_machine_info(self, target: str = SERVER, detailed: bool = False) -> dict[str, Any]:
        """Versions, load, memory and disk. `detailed` adds the GPUs, and the packages that a job's code finds."""
        facts = self._connection.ask(r.GetMachine(as_name("target", target), bool(detailed)))
        return {key: value for key, value in structs.asdict(facts).items() if value is not msgspec.UNSET}

    def get_audit_trail(self, limit: int = 100) -> list[dict[str, Any]]:
        return [structs.asdict(entry) for entry in self._connection.ask(r.GetAudit(as_count("limit", limit, 10_000)))]

    def disable_client(self, site: str) -> None:
        self._connection.ask(r.SetDisabled(as_name("site", site), disabled=True))

    def enable_client(self, site: str) -> None:
        self._connection.ask(r.SetDisabled(as_name("site", site), disabled=False))

    def shutdown(self, target: str) -> None:
        """Stop the daemon of a site, or of the `server`. Running jobs go on if it is started again in time."""
        self._connection.ask(r.Shutdown(as_name("target", target)))

    def check_links(self, sites: Sequence[str] | None = None) -> list[dict[str, Any]]:
        """Have each pair of connected sites exchange a sealed probe. Units are seconds and bytes."""
        if sites is not None and (isinstance(sites, str) or not isinstance(sites, Collection)):
            raise wrong("sites", "a list of names", sites)
        return check_links(self._connection, [] if sites is None else [as_name("a site", site) for site in sites])


def _as_overrides(overrides: object) -> dict[str, str]:
    if overrides is not None and not isinstance(overrides, Mapping):
        raise wrong("overrides", "a dict such as {'lr': 0.05}", overrides)
    return from_values(overrides or {})
