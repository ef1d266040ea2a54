"""Looking up, following and ending the server's jobs."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from ..errors import JobNotFound, JobStateError, Timeout
from ..job.signed import started_event
from ..protocol import requests as r
from ..protocol.events import Event, JobStarted, SiteActive, Status
from ..protocol.pieces import EventReader
from .connection import Connection
from .signed import look_up
from .simulating import remember_real

PAGE = 200
ABORT_PATIENCE = 30.0
_AFTER_ALL = 2**62  # an event number, to ask for a job's tick and not for its history


def overview(link: Connection) -> r.Overview:
    found: r.Overview = link.ask(r.GetOverview())
    if not found.simulated:
        remember_real(link)
    return found


def find(link: Connection, prefix: str, *, patient: bool = False, until: float = math.inf) -> r.JobInfo:
    return look_up(link, prefix, patient=patient, until=until).info


def newest(link: Connection, name_prefix: str, id_prefix: str, limit: float) -> list[r.JobInfo]:
    found: list[r.JobInfo] = []
    while size := int(min(PAGE, limit - len(found))):
        page = link.ask(r.ListJobs(name_prefix, id_prefix, size, found[-1].submit_time if found else None))
        found += page
        if len(page) < size:
            break
    if not all(job.simulated for job in found):
        remember_real(link)
    return found


def meta(job: r.JobInfo) -> dict[str, Any]:
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(job))
    return plain | {"duration": job.start_time and max(0, (job.end_time or time.time()) - job.start_time)}


def waits(link: Connection, job: r.JobInfo) -> Iterator[dict[str, str]]:
    """What a queued job waits for, whenever that is seen to have changed. It ends when the job leaves the queue."""
    after, tick, said = _AFTER_ALL, None, dict[str, str]()
    while job.status == Status.SUBMITTED:
        if job.waiting_for and job.waiting_for != said:
            yield (said := job.waiting_for)
        page = link.ask(r.GetEvents(job.job_id, after, tick), patient=True)
        after, tick, job = page.next, page.tick, find(link, job.job_id, patient=True)


def events(link: Connection, job: str, timeout: float = math.inf) -> Iterator[Event]:
    """To the job's end, with what each site is doing meanwhile."""
    return _as_signed(link, job, _follow(link, job, timeout))


def events_so_far(link: Connection, job: str) -> Iterator[Event]:
    """It waits for none that is yet to happen."""
    return _as_signed(link, job, _stored(link, job))


def _as_signed(link: Connection, job: str, told: Iterator[Event]) -> Iterator[Event]:
    """Whatever the server tells, the events begin with the facts of the signed order, and never with others."""
    started = started_event(look_up(link, job).order)
    yield started
    for number, event in enumerate(told):
        if not isinstance(event, JobStarted):
            yield event
        elif number:  # the job was resumed
            yield started


def _follow(link: Connection, job: str, timeout: float) -> Iterator[Event]:
    until, shown = time.monotonic() + timeout, dict[str, SiteActive]()
    reader = EventReader()
    page = link.ask(r.GetEvents(job, 0))
    while True:
        yield from reader.read(page.events)
        if page.finished:
            return
        yield from (active for active in page.activity if shown.get(active.site) != active)
        shown = {active.site: active for active in page.activity}
        try:
            page = link.ask(r.GetEvents(job, page.next, page.tick), patient=True, until=until)
        except TimeoutError:
            raise timed_out(job, timeout) from None


def _stored(link: Connection, job: str) -> Iterator[Event]:
    reader = EventReader()
    after = 0
    whole = False
    while not whole:
        page = link.ask(r.GetEvents(job, after))
        yield from reader.read(page.events)
        after = page.next
        whole = page.whole


def timed_out(job: str, timeout: float) -> Timeout:
    return Timeout(f"job {job} has not finished within {timeout:g} s. It goes on.")


def abort(link: Connection, prefix: str) -> None:
    """Waits for the job to end, so that it can be resumed or deleted next."""
    job, cuts = find(link, prefix).job_id, link.cuts
    try:
        link.ask(r.Abort(job))
    except JobStateError:
        if link.cuts == cuts or find(link, job).status != Status.ABORTED:  # else only the first reply was lost
            raise
    until, page = time.monotonic() + ABORT_PATIENCE, None
    with suppress(TimeoutError, JobNotFound):
        while page is None or not page.finished:
            request = r.GetEvents(job, page.next, page.tick) if page else r.GetEvents(job, _AFTER_ALL)
            page = link.ask(request, patient=True, until=until)


def delete(link: Connection, prefix: str) -> None:
    job, cuts = find(link, prefix).job_id, link.cuts
    try:
        link.ask(r.Delete(job))
    except JobNotFound:
        if link.cuts == cuts:  # else only the first reply was lost
            raise
