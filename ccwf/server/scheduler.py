"""Which queued jobs can start, and what the others wait for."""

from collections import Counter
from collections.abc import Callable, Iterable

from ..job.links import is_probe
from ..protocol.order import Order
from ..trust.credentials import SERVER


def schedule(
    queue: Iterable[Order], running: Iterable[Order], capacity: Callable[[str], int | str]
) -> dict[str, dict[str, str]]:
    """For each queued job, the sites that it waits for and why; a job that waits for none starts now.

    `capacity` is a site's `max_jobs`, or why it can take none. Jobs start in order, but one that cannot start holds
    up no later one that can. Checks of links have one place of their own at each site.
    """
    busy = Counter((site, is_probe(order)) for order in running for site in order.sites)
    waits = {}
    for order in queue:
        reasons, probe = {}, is_probe(order)
        for site in order.sites:
            if isinstance(room := capacity(site), str):
                reasons[site] = room
            elif (count := busy[site, probe]) >= (1 if probe else room):
                reasons[site] = f"busy with {'another job' if count == 1 else f'{count} other jobs'}"
        if len(order.sites) - len(reasons) >= order.quorum:
            reasons = {}
            busy.update((site, probe) for site in order.sites)
        waits[order.job] = reasons
    return waits


def one_at_a_time(queue: Iterable[Order], busy: bool) -> dict[str, dict[str, str]]:
    """The same for simulated sites: whatever their names, each job's workers are sized to all the hardware."""
    return {order.job: {SERVER: "busy with another job"} if busy or place else {} for place, order in enumerate(queue)}
