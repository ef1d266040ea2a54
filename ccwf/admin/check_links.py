"""`check_links`, which runs a small job of the engine's own and removes it again."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..errors import Error, Timeout, Unreachable, listing
from ..job import links
from ..job.signed import as_new_job
from ..protocol.events import Evaluated, JobFinished
from ..protocol.order import Order
from ..workflow.records import Score
from . import jobs
from .connection import Connection
from .submit import require_known, send, upload


def check_links(link: Connection, sites: Sequence[str]) -> list[dict[str, Any]]:
    known = jobs.overview(link).sites
    require_known(sites, known)
    connected = [site.name for site in known if site.state == "connected"]
    if away := [site for site in sites if site not in connected]:
        raise Unreachable(f"not connected: {listing(away)}.")
    if len(chosen := tuple(dict.fromkeys(sites or connected))) < 2:
        raise Unreachable(f"it takes two connected sites to check a link, not {len(chosen)}.")
    upload(link, links.BUNDLE)
    order = Order("", "check_links", links.BUNDLE.digest, {}, chosen, 2, 0, {})
    job = send(link, as_new_job(order, link.identity.signer))
    try:
        story = list(jobs.events(link, job, timeout := 120 + 5 * len(chosen) ** 2))
    except BaseException as error:
        with suppress(Error):
            jobs.abort(link, job)
        if isinstance(error, Timeout):
            raise Timeout(f"the check did not finish within {timeout} s, and was given up.") from None
        raise
    finally:
        with suppress(Error):  # the measurements are worth more than a tidy list of jobs
            jobs.delete(link, job)
    if isinstance(end := story[-1], JobFinished) and (failure := end.failure):
        raise Error(f"the check failed{f' at {failure.site}' if failure.site else ''}: {failure.message}")
    rows = next((event.record.scores for event in reversed(story) if isinstance(event, Evaluated)), {})
    return [_row(sender, to, rows.get(to, {}).get(sender)) for sender in chosen for to in chosen if sender != to]


def _row(sender: str, receiver: str, score: Score | None) -> dict[str, Any]:
    found = score.metrics if score else {}
    route = "none" if score is None else "direct" if found.get("direct") else "relay"
    return {"from": sender, "to": receiver, "route": route} | {key: found.get(key) for key in ("latency", "throughput")}
