"""Lanes in memory, with seeded delays, on which a test can watch, drop or alter every frame."""

import asyncio
import functools
import random
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from ccwf.trust import credentials
from ccwf.trust.certificates import Authority, Root
from ccwf.trust.sealing import Lane

JOB = "00000000-0000-0000-0000-000000000000"
AUTHORITY = Authority("tests")


@functools.cache
def identity(name):
    return AUTHORITY.issue("server" if name == "server" else "site", name)


_identify = functools.cache(Root(AUTHORITY.root).identify)


@contextmanager
def keys_cached():
    """Each certificate is verified once, and each process's keys are derived once. The sealing stays real."""
    with (
        patch.object(Root, "identify", staticmethod(_identify)),
        patch.object(credentials, "_keys", functools.cache(credentials._keys)),
    ):
        yield


class Frame(NamedTuple):
    lane: Lane
    sender: str
    receiver: str
    header: bytes
    body: bytes


class Network:
    def __init__(self, seed=0, delay=0.02):
        self.random, self.delay = random.Random(seed), delay
        self.lanes, self.seen = {}, []
        self.tamper = lambda frame: [frame]
        self.down, self.cut = set(), set()  # machines that are off, and those that are cut off
        self.noise = 0  # the chance each that a message is lost, repeated, or overtaken
        self.lag = {}  # seconds more, by link
        self._free_at = {}
        self.trace, self.on_step = [], lambda: None  # the time and link of each message that has arrived

    def control(self, sender, receiver, callback, *args):
        self._pass((sender, receiver), {sender, receiver}, callback, args)

    def _pass(self, link, path, callback, args):
        def arrive():
            if not path & (self.down | self.cut):
                callback(*args)
                self.count(link)

        chance = self.random.random() if self.noise else 1
        if path & (self.down | self.cut) or chance < self.noise:
            return
        if chance < 3 * self.noise:
            asyncio.get_running_loop().call_later(self.random.uniform(0, 3), arrive)
        if not 2 * self.noise <= chance < 3 * self.noise:
            self.later(link, arrive)

    def count(self, link):
        """Take note that a message has arrived."""
        self.trace.append((asyncio.get_running_loop().time(), link))
        self.on_step()

    def later(self, link, callback, *args):
        """Each link keeps its order, as TCP does, while different links overtake each other."""
        loop = asyncio.get_running_loop()
        delay = self.lag.get(link, 0) + self.random.uniform(0, self.delay)
        due = max(loop.time() + delay, self._free_at.get(link, 0) + 1e-6)
        self._free_at[link] = due
        loop.call_at(due, callback, *args)

    def stall(self, link, seconds):
        """Nothing more arrives by the link for so long."""
        self._free_at[link] = max(self._free_at.get(link, 0), asyncio.get_running_loop().time() + seconds)

    def carry(self, frame):
        self.seen.append(frame)
        for passed in self.tamper(frame):
            self._pass(passed[:3], {passed.sender, passed.receiver, "server"}, self.deliver, [passed])

    def deliver(self, frame):
        if frame.receiver in self.lanes:
            self.lanes[frame.receiver].on_frame(frame.lane, frame.sender, frame.header, frame.body)


class MemoryLanes:
    def __init__(self, network, site):
        self.network, self.site = network, site

    def attach(self, on_frame, on_admitted):
        self.on_frame, self.on_admitted = on_frame, on_admitted
        self.network.lanes[self.site] = self

    def send(self, lane, peer, header, body):
        if self.network.lanes.get(self.site) is self:
            self.network.carry(Frame(lane, self.site, peer, header, bytes(body)))

    def close(self):
        if self.network.lanes.get(self.site) is self:
            del self.network.lanes[self.site]

    def invite(self, peer):
        return None

    async def dial(self, peer):
        pass

    def is_direct(self, peer):
        return False
