"""Looking up, following and ending the server's jobs."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import Error, JobNotFound, JobStateError, Timeout, listing
from ..job.signed import started_event
from ..protocol import requests as r
from ..protocol.events import SITES_BACK, WAITING_FOR_SITES, Event, JobFinished, JobStarted, Notice, SiteActive, Status
from ..protocol.pieces import EventReader
from . import simulation_guard
from .connection import Connection
from .signed import look_up

PAGE = 200  # jobs in one reply
ABORT_PATIENCE = 30.0  # seconds to wait for an aborted job to end
_AFTER_ALL = 2**62  # an event number beyond any other, with which a request gets a job's tick and no events


def overview(connection: Connection, *, with_jobs: bool = False) -> r.Overview:
    found: r.Overview = connection.ask(r.GetOverview(with_jobs))
    simulation_guard.observe(connection, found)
    return found


def find(connection: Connection, prefix: str, *, patient: bool = False, until: float = math.inf) -> r.JobInfo:
    return look_up(connection, prefix, patient=patient, until=until).info


def newest(
    connection: Connection, name_prefix: str, id_prefix: str, limit: float, statuses: tuple[Status, ...]
) -> list[r.JobInfo]:
    """Up to `limit` jobs whose name and id begin so, with one of the `statuses` if there are any, newest first."""
    found: list[r.JobInfo] = []
    while size := int(min(PAGE, limit - len(found))):
        before = found[-1].submit_time if found else None
        page = connection.ask(r.ListJobs(name_prefix, id_prefix, size, before, statuses))
        found += page
        if len(page) < size:
            break
    simulation_guard.observe(connection, *found)
    return found


def meta(job: r.JobInfo) -> dict[str, Any]:
    """The job as the plain values that the API returns."""
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(job))
    return plain | {"duration": job.start_time and max(0, (job.end_time or time.time()) - job.start_time)}


def waiting(reasons: Mapping[str, str]) -> str:
    """What a job waits for, in words. Sites with the same reason are named together."""
    sites: dict[str, list[str]] = {}
    for site, why in reasons.items():
        sites.setdefault(why, []).append(site)
    return f"waits for {listing([f'{listing(names)} ({why})' for why, names in sites.items()])}"


def waits(connection: Connection, job: r.JobInfo) -> Iterator[dict[str, str]]:
    """What a queued job waits for, whenever that is seen to have changed. It ends when the job leaves the queue."""
    tick = None
    said: dict[str, str] = {}
    while job.status == Status.SUBMITTED:
        if job.waiting_for and job.waiting_for != said:
            said = job.waiting_for
            yield said
        tick = connection.ask(r.GetEvents(job.job_id, _AFTER_ALL, tick), patient=True).tick
        job = find(connection, job.job_id, patient=True)


def events(
    connection: Connection,
    job: str,
    timeout: float = math.inf,
    on_wait: Callable[[Notice], None] = lambda notice: None,
) -> Iterator[Event]:
    """The job's events from its first to its end, with what each site is doing meanwhile.

    `on_wait` is given the notice that begins a wait for sites, unless that wait is already over.
    """
    return _as_signed(connection, job, _follow(connection, job, timeout, on_wait))


def events_so_far(connection: Connection, job: str) -> Iterator[Event]:
    """The events that the server has stored of the job by now."""
    return _as_signed(connection, job, _stored(connection, job))


def _as_signed(connection: Connection, job: str, told: Iterator[Event]) -> Iterator[Event]:
    """The events that the server has `told`, with `JobStarted` made from the signed order, which it cannot forge."""
    started = started_event(look_up(connection, job).order)
    yield started
    for number, event in enumerate(told):
        if not isinstance(event, JobStarted):
            yield event
        elif number:  # the job was resumed
            yield started


def _follow(connection: Connection, job: str, timeout: float, on_wait: Callable[[Notice], None]) -> Iterator[Event]:
    until = time.monotonic() + timeout
    shown: dict[str, SiteActive] = {}
    reader = EventReader()
    wait: Notice | None = None
    page = connection.ask(r.GetEvents(job, 0))
    while True:
        for event in reader.read(page.events):
            if isinstance(event, Notice) and event.kind == WAITING_FOR_SITES:
                wait = event
            elif isinstance(event, JobFinished) or (isinstance(event, Notice) and event.kind == SITES_BACK):
                wait = None
            yield event
        if page.finished:
            return
        if wait is not None and page.whole:
            on_wait(wait)
            wait = None
        yield from (active for active in page.activity if shown.get(active.site) != active)
        shown = {active.site: active for active in page.activity}
        try:
            page = connection.ask(r.GetEvents(job, page.next, page.tick), patient=True, until=until)
        except TimeoutError:
            raise timed_out(job, timeout) from None


def _stored(connection: Connection, job: str) -> Iterator[Event]:
    reader = EventReader()
    after = 0
    whole = False
    while not whole:
        page = connection.ask(r.GetEvents(job, after))
        yield from reader.read(page.events)
        after = page.next
        whole = page.whole


def timed_out(job: str, timeout: float) -> Timeout:
    return Timeout(f"job {job} has not finished within {timeout:g} s. It goes on.")


def abort(connection: Connection, prefix: str) -> None:
    """Abort the job and wait for it to end, so that it can be resumed or deleted next."""
    job = find(connection, prefix).job_id
    cuts = connection.cuts
    try:
        connection.ask(r.Abort(job))
    except JobStateError:
        # After a cut the request was sent again, and may have been refused because the first one had succeeded.
        if connection.cuts == cuts or find(connection, job).status != Status.ABORTED:
            raise
    until = time.monotonic() + ABORT_PATIENCE
    page = None
    with suppress(TimeoutError, JobNotFound):
        while page is None or not page.finished:
            request = r.GetEvents(job, page.next, page.tick) if page else r.GetEvents(job, _AFTER_ALL)
            page = connection.ask(request, patient=True, until=until)


def to_delete(connection: Connection, prefixes: Sequence[str]) -> list[r.JobInfo]:
    """The jobs with these ids, each once. Of several, all are checked first, so that a slip deletes none."""
    found = {info.job_id: info for info in (find(connection, prefix) for prefix in prefixes)}
    unfinished = [f"job {job} is {info.status}" for job, info in found.items() if not info.status.finished]
    if unfinished and len(found) > 1:
        raise JobStateError(f"{listing(unfinished, 3)}, and only a finished job can be deleted. No job was deleted.")
    return list(found.values())


def delete_all(connection: Connection, jobs: Sequence[r.JobInfo]) -> None:
    """Delete one after the other. If the server refuses one of several, the error says which have gone."""
    for done, job in enumerate(jobs):
        try:
            delete(connection, job.job_id)
        except Error as error:
            if len(jobs) == 1:
                raise
            gone = listing([info.job_id for info in jobs[:done]]) or "none"
            raise type(error)(f"job {job.job_id}: {str(error).rstrip('.')}. Deleted before it: {gone}.") from None


def delete(connection: Connection, job: str) -> None:
    cuts = connection.cuts
    try:
        connection.ask(r.Delete(job))
    except JobNotFound:
        if connection.cuts == cuts:  # else the request was sent twice, and the first one deleted the job
            raise
