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


def check_links(connection: Connection, sites: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each direction between each two of `sites`, or of all connected sites if that is empty."""
    known = jobs.overview(connection).sites
    require_known(sites, known)
    connected = [site.name for site in known if site.state == "connected"]
    if away := [site for site in sites if site not in connected]:
        raise Unreachable(f"not connected: {listing(away)}.")
    chosen = tuple(dict.fromkeys(sites or connected))
    if len(chosen) < 2:
        raise Unreachable(f"it takes two connected sites to check a link, not {len(chosen)}.")
    upload(connection, links.BUNDLE)
    order = Order(
        job="", name="check_links", bundle=links.BUNDLE.digest, overrides={}, sites=chosen, quorum=2, seed=0, values={}
    )
    job = send(connection, as_new_job(order, connection.identity.signer))
    timeout = 120 + 5 * len(chosen) ** 2
    try:
        events = list(jobs.events(connection, job, timeout))
    except BaseException as error:
        with suppress(Error):
            jobs.abort(connection, job)
        if isinstance(error, Timeout):
            raise Timeout(f"the check did not finish within {timeout} s, and was given up.") from None
        raise
    finally:
        with suppress(Error):  # the measurements are worth more than a tidy list of jobs
            jobs.delete(connection, job)
    end = events[-1]
    if isinstance(end, JobFinished) and (failure := end.failure):
        raise Error(f"the check failed{f' at {failure.site}' if failure.site else ''}: {failure.message}")
    # The job reports what each receiver measured as its scores, with the senders in the place of the models.
    rows = next((event.record.scores for event in reversed(events) if isinstance(event, Evaluated)), {})
    return [_row(sender, to, rows.get(to, {}).get(sender)) for sender in chosen for to in chosen if sender != to]


def _row(sender: str, receiver: str, score: Score | None) -> dict[str, Any]:
    found = score.metrics if score else {}
    route = "direct" if found.get("direct") else "relay"
    return {
        "from": sender,
        "to": receiver,
        "route": "none" if score is None else route,
        "latency": found.get("latency"),
        "throughput": found.get("throughput"),
    }
