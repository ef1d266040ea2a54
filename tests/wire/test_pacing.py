"""Pulls over direct lanes that share one slow link, on the fake clock."""

import asyncio
from collections import Counter

import numpy as np
import pytest

from ccwf.tensors.packed import CHUNK, pack
from ccwf.trust.credentials import make_credential
from ccwf.trust.sealing import Lane
from ccwf.wire.peers import Hooks, SealedPeers
from ccwf.wire.pull_window import FAST_LINK, LANES_AT_ONCE, PeerShare, PullWindow
from tests.support.clock import on_fake_clock
from tests.support.network import JOB, MemoryLanes, Network, identity, keys_cached
from tests.wire.test_peers import label

MODEL = pack({"w": np.random.default_rng(0).integers(0, 256, CHUNK + 12345, np.uint8)})
MEGABIT = 125_000  # bytes


class Downlink:
    """The site `z`, whose peers' chunks queue for one link. The latest `fetch` leaves its `lengths` and `waits`."""

    def __init__(self, peers, rate, round_trip=0.001, direct=True):
        self.rate = rate
        self.round_trip = round_trip
        self.frozen = set()
        self.lost = 0  # of the next chunks
        self._free_at = 0
        self._network = Network(delay=0)
        self._network.carry = self._carry
        credentials = {site: make_credential(identity(site), JOB, site) for site in (*peers, "z")}
        hooks = Hooks(lambda: None, pytest.fail, pytest.fail)
        self.ends = {}
        for site, credential in credentials.items():
            lanes = MemoryLanes(self._network, site)
            lanes.is_direct = lambda peer: direct
            self.ends[site] = SealedPeers(credential, list(credentials), lanes, hooks)
            self.ends[site].enter(1, {name: known.card for name, known in credentials.items()}, private=True)

    def _carry(self, frame):
        loop = asyncio.get_running_loop()
        if frame.lane == Lane.MESSAGES or frame.sender == "z":
            self._network.later(frame[:3], self._network.deliver, frame)
        elif self.lost and label(frame).kind == "chunk":
            self.lost -= 1
        elif frame.sender not in self.frozen:
            self.lengths.append(label(frame).length)
            self.waits.append(max(self._free_at - loop.time(), 0))
            self._free_at = max(self._free_at, loop.time()) + len(frame.body) / self.rate
            self._flying[frame.sender] += 1
            self.most_lanes = max(self.most_lanes, len(+self._flying))
            loop.call_at(self._free_at + self.round_trip, self._arrive, frame)

    def _arrive(self, frame):
        self._flying[frame.sender] -= 1
        self._network.deliver(frame)

    async def begin(self, peers):
        self.lengths = []
        self.waits = []
        self.most_lanes = 0
        self._flying = Counter()
        with keys_cached():
            for site in peers:
                self.ends[site].send("z", "topic", b"", [MODEL])
            offers = [(await self.ends["z"].mailbox.take("topic", site)).models[0] for site in peers]
        return [asyncio.create_task(offer.load()) for offer in offers]

    async def fetch(self, peers):
        """Load a model from each, and return the share of that time in which the link was busy."""
        loads = await self.begin(peers)
        began = asyncio.get_running_loop().time()
        for model in await asyncio.wait_for(asyncio.gather(*loads), 600):
            assert np.array_equal(model.data, MODEL.data)
        return len(peers) * MODEL.data.size / self.rate / (asyncio.get_running_loop().time() - began)

    async def measure(self, peers):
        for _ in range(3):
            await self.fetch(peers)


@pytest.mark.parametrize(("megabits", "round_trip"), [(10, 0.001), (100, 0.001), (100, 0.1), (30, 0.3)])
@on_fake_clock
async def test_a_slow_link_is_kept_busy_with_a_short_queue(megabits, round_trip):
    link = Downlink("abc", megabits * MEGABIT, round_trip)
    await link.measure("abc")
    assert await link.fetch("abc") > 0.85
    assert np.median(link.waits) < 0.15


@on_fake_clock
async def test_a_link_that_has_become_faster_is_filled_again():
    link = Downlink("abc", 30 * MEGABIT, 0.05)
    await link.measure("abc")
    link.rate *= 4
    await link.measure("abc")
    assert await link.fetch("abc") > 0.85


@on_fake_clock
async def test_a_far_link_that_once_held_one_short_chunk_for_each_peer_is_filled_again():
    link = Downlink("abc", 2 * MEGABIT, 0.3)
    await link.measure("abc")
    link.rate = 100 * MEGABIT
    await link.measure("abc")
    assert await link.fetch("abc") > 0.4


@pytest.mark.parametrize("round_trip", [0.06, 0.12, 0.3])
@pytest.mark.parametrize("lanes", [2, 3, 11, 30])
def test_a_paced_window_has_more_on_its_way_than_the_measured_rate_needs(lanes, round_trip):
    """Or else the rate that it measures next can be no higher, whatever the link has become."""
    for rate in np.geomspace(MEGABIT, 300 * MEGABIT, 20):
        window = PullWindow()
        window._rate.per_second = rate
        window.share_among(lanes, 0)
        for peer in [PeerShare() for _ in range(lanes)]:
            peer.delay.add(round_trip, 0)
            while (length := window.paced_length(peer, CHUNK)) and window.has_room(peer, length, paced=True):
                window.on_asked(peer, length, 0)
        assert window._used > 1.1 * rate * round_trip


@pytest.mark.parametrize(
    ("peers", "rate", "direct"),
    [("abc", 2 * FAST_LINK, True), ("a", 100 * MEGABIT, True), ("abc", 100 * MEGABIT, False)],
    ids=["a fast link", "one sender", "the relay"],
)
@on_fake_clock
async def test_chunks_stay_whole_where_lanes_do_not_compete(peers, rate, direct):
    link = Downlink(peers, rate, 0, direct)
    for _ in range(14 if rate > FAST_LINK else 6):
        await link.fetch(peers)
    assert link.ends["z"]._transfers._puller._window._rate.per_second < 1.5 * rate
    assert sorted(set(link.lengths) - {0}) == [MODEL.data.size - CHUNK, CHUNK]


@on_fake_clock
async def test_many_peers_take_turns_and_frozen_ones_hold_up_no_other():
    peers = "abcdefgh"
    link = Downlink(peers, 100 * MEGABIT)
    await link.measure(peers)
    await link.fetch(peers)
    assert LANES_AT_ONCE <= link.most_lanes < len(peers)
    link.frozen = set(peers[:-1])
    *stuck, last = await link.begin(peers)
    await asyncio.wait_for(last, 5)
    await asyncio.sleep(2)
    assert link.ends["z"].silent_peers() == sorted(link.frozen)
    link.frozen = set()
    await asyncio.wait_for(asyncio.gather(*stuck), 60)


@on_fake_clock
async def test_lost_chunks_are_asked_for_again_and_cancelled_reads_give_their_room_back():
    link = Downlink("abc", 100 * MEGABIT)
    await link.measure("abc")
    loads = await link.begin("abc")
    await asyncio.sleep(0.1)
    for load in loads:
        load.cancel()
    await asyncio.sleep(1)
    assert link.ends["z"]._transfers._puller._window._used == 0
    link.lost = 5
    await link.fetch("abc")
    assert link.lost == 0
