"""Which queued jobs can start on real sites, and what the others wait for."""

from collections import Counter
from collections.abc import Callable, Iterable

from ...job.links import is_probe
from ...protocol.order import Order
from .interface import Waits


def schedule(queue: Iterable[Order], running: Iterable[Order], capacity: Callable[[str], int | str]) -> Waits:
    """For each queued job, the sites that it waits for and why; a job that waits for none starts now.

    `capacity` gives a site's `max_jobs`, or why it can take no job. Jobs start in order, but a job that cannot start
    holds up no later job that can. Checks of links do not count as jobs: each site has room for one beside those.
    """
    busy = Counter((site, is_probe(order)) for order in running for site in order.sites)
    waits = {}
    for order in queue:
        probe = is_probe(order)
        reasons = {}
        for site in order.sites:
            room = capacity(site)
            taken = busy[site, probe]
            if isinstance(room, str):
                reasons[site] = room
            elif taken >= (1 if probe else room):
                reasons[site] = "busy with another job" if taken == 1 else f"busy with {taken} other jobs"
        if len(order.sites) - len(reasons) >= order.quorum:
            reasons = {}
            busy.update((site, probe) for site in order.sites)
        waits[order.job] = reasons
    return waits
