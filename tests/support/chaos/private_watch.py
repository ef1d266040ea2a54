"""A watch on all that the sites of an in-memory job release into private sums, and on what they have paid by then."""

import math
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from ccwf.runtime.sums.summer import Summer
from ccwf.storage.sum_journal import SumJournal


class PrivateReleases:
    """The complaints wait for `check`, since one that is raised in a job process would only fail the job."""

    def __init__(self):
        self.inputs = defaultdict(set)  # by site, journal and slot. A site that has lost its disk has a new journal
        self.latest = defaultdict(dict)  # by slot and site
        self.rho = {}  # by slot
        self._complaints = []

    def add(self, site_summer, vector):
        site = site_summer._messenger.site
        after = site_summer._history.next_slot
        slot = after._replace(number=after.number - 1)
        on_disk = SumJournal(site_summer._outbox._directory)
        self.inputs[site, on_disk.id, slot].add(vector.tobytes())
        self.latest[slot][site] = vector.view("<i8").copy()
        owed = sum(
            len(given) * self.rho[at]
            for (by, journal, at), given in self.inputs.items()
            if (by, journal, at.workflow) == (site, on_disk.id, slot.workflow)
        )
        paid = math.fsum(each.rho for each in on_disk.payments if each.slot.workflow == slot.workflow)
        if len(self.inputs[site, on_disk.id, slot]) > 1:
            self._complaints.append(f"a released value has changed: {site}, {slot}")
        if owed > paid * (1 + 1e-9):
            self._complaints.append(f"{site} has released {slot} unpaid")
        if paid > site_summer._plan.privacy.rho * (1 + 1e-9):
            self._complaints.append(f"{site} has spent more than the workflow declares")

    def check(self):
        assert not self._complaints, self._complaints[0]

    def total(self, workflow, round, clip):
        """The sum of all that was released in a workflow, up to that round."""
        return sum(
            np.sum(list(inputs.values()), axis=0) * clip / math.sqrt(2 * self.rho[slot]) / 2**24
            for slot, inputs in self.latest.items()
            if slot.workflow == workflow and slot.round <= round
        )


@contextmanager
def watching_private_releases():
    seen = PrivateReleases()
    make_sum = Summer._sum
    exchange = Summer._exchange

    def watched_sum(self, messages, plan, new_input):
        _, seen.rho[self._history.next_slot] = plan.noise
        return make_sum(self, messages, plan, new_input)

    def watched_exchange(self, messages, own, *rest):
        seen.add(self, own.vector)
        return exchange(self, messages, own, *rest)

    with patch.object(Summer, "_sum", watched_sum), patch.object(Summer, "_exchange", watched_exchange):
        try:
            yield seen
        finally:
            seen.check()
