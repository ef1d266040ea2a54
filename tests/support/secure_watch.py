"""A watch on all that the sites of an in-memory job release into masked sums."""

from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from ccwf.runtime.secure_rounds.masked_round import MaskedRound
from ccwf.runtime.shards.ring_shards import offered_shard
from ccwf.runtime.sums import summer
from ccwf.runtime.sums.pads import Pads


class SentUpdate(NamedTuple):
    """A site's whole vector of integers in one round: as it is, and as its owners can pull it."""

    site: str
    round: int
    plain: np.ndarray
    masked: np.ndarray
    pads: Pads
    context: bytes


class Releases:
    """`reopenings` tells how often the site that releases has seen the training reopened: later workflows sum anew."""

    def __init__(self, reopenings):
        self._reopenings = reopenings
        self.updates = []
        self.inputs = defaultdict(set)  # by site and slot, each input with its pad context
        self._inputs_by_run = defaultdict(set)
        self._journals_summed_with = defaultdict(set)  # by site, its own journal, and peer
        self.covered = defaultdict(set)  # by pad and the side of its pair, the inputs that it has covered

    def add(self, site_summer, context, vector):
        after = site_summer._history.next_slot
        slot = after._replace(number=after.number - 1)
        place = (site_summer._messenger.site, slot)
        self.inputs[place].add((context, vector.tobytes()))
        journal = site_summer._journal.id
        run = self._reopenings() if slot.workflow else 0
        self._inputs_by_run[place, run, journal].add((context, vector.tobytes()))
        for peer, theirs in site_summer._pads.journals.items():
            self._journals_summed_with[place[0], journal, peer].add(theirs)
        for side, all_seeds in enumerate(site_summer._pads[:2]):
            for seeds in all_seeds:
                self.covered[seeds, context, side].add((slot, vector.tobytes()))

    def check_nothing_was_given_twice(self, has_trained=True):
        """A site that has lost its journal cannot know better. Its second input stays noise, as no peer joins it."""
        assert self.updates or not has_trained, "no update was released"
        twice = [place for place, given in self._inputs_by_run.items() if len(given) > 1]
        assert not twice, f"a slot got two inputs or two contexts: {twice}"
        joined = [key for key, journals in self._journals_summed_with.items() if len(journals) > 1]
        assert not joined, f"a site went on with a peer that had lost its journal: {joined}"
        assert all(len(inputs) == 1 for inputs in self.covered.values()), "a pad covered two inputs"


@contextmanager
def watching_releases(reopenings=lambda: 0):
    seen = Releases(reopenings)
    exchange = summer.Summer._exchange
    sum_integers = MaskedRound._sum_integers

    def watched_exchange(self, messages, own, *rest):
        seen.add(self, summer.pad_context(own.context, own.origin), own.vector)
        return exchange(self, messages, own, *rest)

    async def watched_integers(self, plan, integers, senders, masking):
        summing = self._masked_summing
        pieces = list(plan.vector.layout.ranges(2**30))
        plain, masked = [
            np.array(await offered_shard(integers, pieces, how).read(0, plan.vector.layout.nbytes) if pieces else [])
            for how in (None, masking)
        ]
        seen.updates.append(
            SentUpdate(self._site, summing._round, plain, masked, summing._summer._pads, masking.context)
        )
        seen.add(summing._summer, masking.context, plain)
        await sum_integers(self, plan, integers, senders, masking)

    with (
        patch.object(summer.Summer, "_exchange", watched_exchange),
        patch.object(MaskedRound, "_sum_integers", watched_integers),
    ):
        yield seen
