"""Which queued jobs can start on real sites, and what the others wait for."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache

from ...job.links import is_probe
from ...protocol.order import Order
from .interface import Waits


def has_quorum(order: Order, unavailable: Collection[str]) -> bool:
    return len(order.sites) - len(unavailable) >= order.quorum


def schedule(
    queue: Iterable[Order],
    running: Iterable[Order],
    capacity: Callable[[str], int | str],
    obstacle: Callable[[str, str], str | None] = lambda job, site: None,
    can_do_without: Callable[[Order, Collection[str]], bool] = has_quorum,
) -> Waits:
    """For each queued job, the sites that it waits for and why; a job that waits for none starts now.

    `capacity` gives a site's `max_jobs`, or why it can take no job. Jobs start in order, but a job that cannot start
    holds up no later job that can. Checks of links do not count as jobs: each site has room for one beside those.

    `obstacle` gives why a site is not ready for one job, such as that its owner has yet to approve it. A tolerant job
    that runs without such a site takes no place there.
    """

    def places(order: Order) -> list[tuple[str, bool]]:
        return [(site, is_probe(order)) for site in order.sites if obstacle(order.job, site) is None]

    capacity = cache(capacity)
    busy = Counter(place for order in running for place in places(order))
    waits = {}
    for order in queue:
        probe = is_probe(order)
        reasons = {}
        for site in order.sites:
            room = capacity(site)
            taken = busy[site, probe]
            if isinstance(room, str):
                reasons[site] = room
            elif reason := obstacle(order.job, site):
                reasons[site] = reason
            elif taken >= (1 if probe else room):
                reasons[site] = "busy with another job" if taken == 1 else f"busy with {taken} other jobs"
        if can_do_without(order, reasons):
            reasons = {}
            busy.update(places(order))
        waits[order.job] = reasons
    return waits
