"""The network of `ccwf.testing`, on which a test can also watch, drop or alter every frame."""

import asyncio
import functools
from contextlib import contextmanager
from unittest.mock import patch

from ccwf.testing.network import AUTHORITY, JOB, MemoryLanes, MemoryNetwork, identity
from ccwf.trust import credentials
from ccwf.trust.certificates import Root

__all__ = ["AUTHORITY", "JOB", "MemoryLanes", "Network", "identity", "keys_cached"]

_identify = functools.cache(Root(AUTHORITY.root).identify)


@contextmanager
def keys_cached():
    """Each certificate is verified once, and each process's keys are derived once. The sealing stays real."""
    with (
        patch.object(Root, "identify", staticmethod(_identify)),
        patch.object(credentials, "_keys", functools.cache(credentials._keys)),
    ):
        yield


class Network(MemoryNetwork):
    def __init__(self, seed=0, delay=0.02):
        super().__init__(seed, delay)
        self.seen = []
        self.tamper = lambda frame: [frame]
        self.cut = set()  # machines that are on, and cut off
        self.noise = 0  # the chance each that a message is lost, repeated, or overtaken
        self.lag = {}  # seconds more, by link
        self.trace, self.on_step = [], lambda: None  # the time and link of each message that has arrived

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

    def _seconds_on(self, link):
        return self.lag.get(link, 0) + super()._seconds_on(link)

    def stall(self, link, seconds):
        """Nothing more arrives by the link for so long."""
        self._free_at[link] = max(self._free_at.get(link, 0), asyncio.get_running_loop().time() + seconds)

    def carry(self, frame):
        self.seen.append(frame)
        for passed in self.tamper(frame):
            super().carry(passed)
