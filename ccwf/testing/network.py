"""A network in memory with seeded delays, and the certificates of the machines on it."""

import asyncio
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..trust.certificates import Authority, Identity
from ..trust.credentials import SERVER
from ..trust.sealing import Buffer, Lane
from ..wire.lanes import Invitation

JOB = "00000000-0000-0000-0000-000000000000"
AUTHORITY = Authority("tests")
Link = tuple[Lane | str, ...]


@functools.cache
def identity(name: str) -> Identity:
    return AUTHORITY.issue("server" if name == SERVER else "site", name)


class MemoryFrame(NamedTuple):
    """A sealed frame on its way from one job process to another."""

    lane: Lane
    sender: str
    receiver: str
    header: bytes
    body: bytes


class MemoryNetwork:
    """The links between all machines. Each keeps its order, as TCP does, while different links overtake each other."""

    def __init__(self, seed: int = 0, delay: float = 0.02) -> None:
        self.random = random.Random(seed)
        self.delay = delay
        """The most seconds that a message takes."""
        self.lanes: dict[str, MemoryLanes] = {}
        self.down: set[str] = set()
        """The machines that are off."""
        self._free_at: dict[Link, float] = {}

    def control(self, sender: str, receiver: str, callback: Callable[..., None], *args: Any) -> None:
        """Carry a message between two daemons. `callback(*args)` is its arrival."""
        self._pass((sender, receiver), {sender, receiver}, callback, args)

    def carry(self, frame: MemoryFrame) -> None:
        """Carry a frame through the server's relay."""
        self._pass(frame[:3], {frame.sender, frame.receiver, SERVER}, self.deliver, [frame])

    def deliver(self, frame: MemoryFrame) -> None:
        if frame.receiver in self.lanes:
            self.lanes[frame.receiver].on_frame(frame.lane, frame.sender, frame.header, frame.body)

    def later(self, link: Link, callback: Callable[..., None], *args: Any) -> None:
        loop = asyncio.get_running_loop()
        due = max(loop.time() + self._seconds_on(link), self._free_at.get(link, 0) + 1e-6)
        self._free_at[link] = due
        loop.call_at(due, callback, *args)

    def _seconds_on(self, link: Link) -> float:
        return self.random.uniform(0, self.delay)

    def _pass(self, link: Link, path: set[str], callback: Callable[..., None], args: Sequence[Any]) -> None:
        """A message is lost if a machine on its `path` is off when it leaves or when it would arrive."""

        def arrive() -> None:
            if not path & self.down:
                callback(*args)

        if not path & self.down:
            self.later(link, arrive)


class MemoryLanes:
    """The `Lanes` of one job process. It has no direct lane."""

    def __init__(self, network: MemoryNetwork, site: str) -> None:
        self.network = network
        self.site = site

    def attach(self, on_frame: Callable[[Lane, str, bytes, Buffer], None], on_admitted: Callable[[str], None]) -> None:
        self.on_frame = on_frame
        self.on_admitted = on_admitted
        self.network.lanes[self.site] = self

    def send(self, lane: Lane, peer: str, header: bytes, body: Buffer) -> None:
        if self.network.lanes.get(self.site) is self:
            self.network.carry(MemoryFrame(lane, self.site, peer, header, bytes(body)))

    def close(self) -> None:
        if self.network.lanes.get(self.site) is self:
            del self.network.lanes[self.site]

    def invite(self, peer: str) -> Invitation | None:
        return None

    def accept(self, peer: str, invitation: Invitation) -> None:
        pass

    async def dial(self, peer: str) -> None:
        pass

    def is_direct(self, peer: str) -> bool:
        return False
