"""The figures of a daemon at one moment. They are taken on its loop, and may then be read from any thread."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import get_args

from ..job.links import is_probe
from ..job_store.store import StoredJob
from ..kit.kit import Kit
from ..protocol.job_progress import FAILED, FAILURE_SHOWN, MAX_SHOWN, JobProgress, JobState
from ..server.daemon import Server
from ..site.daemon import Site
from ..storage.room import Space, space_at
from ..trust.certificates import expiry
from ..wire.sockets import TRAFFIC


@dataclass(frozen=True, kw_only=True)
class Reading:
    """All that /metrics shows of a daemon. Times are Unix times."""

    project: str
    kind: str
    name: str
    time: float
    jobs: list[JobProgress]
    sent: int
    received: int
    disk: Space
    expiries: dict[tuple[str, str], float]
    """When each certificate expires, by its holder's kind and name."""
    sites: dict[str, bool] = field(default_factory=dict)
    """At the server, whether each site that is not disabled is connected."""
    reaches_server: bool | None = None
    """At a site, whether it is connected."""


def take_reading(daemon: Server | Site, kit: Kit, state: Path) -> Reading:
    if isinstance(daemon, Server):
        return _read_server(daemon, kit, state)
    return replace(_read_daemon(kit, state, daemon.progress.jobs()), reaches_server=daemon.is_connected)


def _read_server(server: Server, kit: Kit, state: Path) -> Reading:
    reading = _read_daemon(kit, state, _jobs_of(server))
    members = server.connections.roster.members().values()
    enabled = [member for member in members if member.name not in server.store.disabled]
    return replace(
        reading,
        expiries=reading.expiries | {(member.kind, member.name): member.expires for member in enabled},
        sites={site.name: site.state == "connected" for site in server.sites.describe({}) if site.state != "disabled"},
    )


def _read_daemon(kit: Kit, state: Path, jobs: Iterable[JobProgress]) -> Reading:
    identity = kit.identity
    return Reading(
        project=kit.project,
        kind=identity.signer.kind,
        name=identity.name,
        time=time.time(),
        jobs=_the_first_in_each_state(list(jobs)),
        sent=TRAFFIC.sent,
        received=TRAFFIC.received,
        disk=min(space_at(state), space_at(state / "jobs"), key=lambda space: space.free),  # a link may part them
        expiries={
            (identity.signer.kind, identity.name): identity.expires,
            ("root", kit.project): expiry(identity.root),
        },
    )


def _jobs_of(server: Server) -> Iterator[JobProgress]:
    def progress(job: StoredJob, state: JobState, committed: float | None = None) -> JobProgress:
        checkpoint = job.ledger.checkpoint
        return JobProgress(job.order.job, job.order.name, state, checkpoint.round if checkpoint else None, committed)

    for job in server.jobs.open_jobs():
        record = job.record
        if is_probe(job.order) or record.status.finished:
            continue
        if record.committed is None:
            yield progress(job, "queued")
        else:
            yield progress(job, "waiting" if job.ledger.is_waiting else "running", record.committed)
    for job in server.store.last_ended_as(FAILED, MAX_SHOWN):
        if not is_probe(job.order) and (job.record.ended or 0) > time.time() - FAILURE_SHOWN:
            yield progress(job, "failed")


def _the_first_in_each_state(jobs: list[JobProgress]) -> list[JobProgress]:
    """Copies of them, so that a long queue makes no more series than a short one, and hides no other job."""
    in_states = ((job for job in jobs if job.state == state) for state in get_args(JobState))
    return [replace(job) for in_state in in_states for job in islice(in_state, MAX_SHOWN)]
