"""The lines of the server's own log about a job's start and end, and about the sites that it loses and regains.

That log often goes to a collector, which more people read than the project has admins. So it leaves out the text of an
error that a site has let out only by its rule `share_logs`.
"""

import logging
import re

from ..errors import SHARED_BY_RULE
from ..logs import log
from ..protocol.events import SITES_BACK, WAITING_FOR_SITES, Event, Failure, JobFinished, Notice, Status
from ..protocol.order import Order

_ABOUT_SITES = {  # the level and the words for each kind of notice
    "site_lost": (logging.WARNING, "has lost {site}"),
    "site_returned": (logging.INFO, "has regained {site}"),
    "site_restarted": (logging.INFO, "goes on after a restart of {site}"),
    "process_killed": (logging.WARNING, "has lost a process at {site}"),
    "site_retried": (logging.INFO, "tries {site} again"),
    WAITING_FOR_SITES: (logging.WARNING, "waits for sites"),
    SITES_BACK: (logging.INFO, "has its sites back"),
}
_TYPE = re.compile(r"([A-Z]\w*(?:Error|Exception)): ")
_PLACE = re.compile(r"( \([\w./-]+\.py:\d+\))\. ")


def log_start(order: Order, submitter: str) -> None:
    line = f"job {order.job} ({order.name}) starts"
    log.info("%s", line, kind="job_started", job=order.job, submitter=submitter, attempt=order.attempt)


def log_event(order: Order, event: Event) -> None:
    """Write the event's line, if it has one."""
    if isinstance(event, JobFinished):
        _log_end(order, event.failure)
    elif isinstance(event, Notice) and event.kind in _ABOUT_SITES:
        level, words = _ABOUT_SITES[event.kind]
        line = f"job {order.job} ({order.name}) {words.format(site=event.site)}: {_without_shared_text(event.detail)}"
        log.log(level, "%s", line, kind=event.kind, job=order.job, site=event.site, round=event.round)


def _log_end(order: Order, failure: Failure | None) -> None:
    status = str(failure.status if failure else Status.COMPLETED)
    line = f"job {order.job} ({order.name}) is {status}"
    if failure is None:
        log.info("%s", line, kind="job_ended", job=order.job, status=status)
        return
    log.log(
        logging.INFO if failure.status == Status.ABORTED else logging.WARNING,
        "%s: %s",
        line,
        _without_shared_text(failure.message),
        kind="job_ended",
        job=order.job,
        status=status,
        site=failure.site,
        workflow=failure.workflow,
        round=failure.round,
    )


def _without_shared_text(message: str) -> str:
    """The message on one line. Of one that may quote a site's data, only the error's type and place are left."""
    if SHARED_BY_RULE not in message:
        return " ".join(message.split())
    kind = _TYPE.match(message)
    places = _PLACE.findall(message)
    return f"{kind[1] if kind else 'an error'}{places[-1] if places else ''}. show_errors has its text."
