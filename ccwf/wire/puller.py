"""The receiver's side of bulk transfer: it asks for chunks, a window at a time, and again for those that were lost."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from ..errors import ProtocolError
from ..tensors.packed import CHUNK
from ..trust.sealing import Buffer, IncomingFrame, Lane, ProcessPair, StaleFrame
from .pull_window import PeerShare, PullWindow
from .reliable_stream import Prober

ANSWERS = {Lane.RELAY: Lane.RELAY, Lane.DIAL: Lane.LISTEN}  # the lane on which a request's answer comes back


class Label(Struct, frozen=True, array_like=True):
    """The description of a bulk frame. It is sealed as associated data, which ties a chunk to its place."""

    kind: Literal["pull", "chunk", "probe", "echo"]
    request: int
    view: int = 0
    transfer: int = 0
    offset: Annotated[int, Meta(ge=0)] = 0
    length: Annotated[int, Meta(ge=0, le=CHUNK)] = 0


@dataclass(slots=True, eq=False)
class _Read:
    """A range of a peer's model that a task waits for. It comes in one or more chunks."""

    view: int
    transfer: int
    offset: int
    into: memoryview
    done: asyncio.Future[None]
    asked: int = 0  # bytes, as is `arrived`
    arrived: int = 0


@dataclass(slots=True)
class _Pull:
    """A request for one chunk, which waits for its answer."""

    label: Label
    read: _Read
    since: float
    lane: Lane = Lane.RELAY
    asked: int = 0  # when it was last sent, on the counter that numbers requests and probes


@dataclass
class _PullsFromPeer:
    """What this process wants of one peer, and the timer that asks whether any open request was lost."""

    prober: Prober
    share: PeerShare = field(default_factory=PeerShare)
    waiting: deque[_Read] = field(default_factory=deque)
    """The reads that are not yet asked for in full, in order."""
    pulls: dict[int, _Pull] = field(default_factory=dict)
    """The open requests, by number."""
    unanswered: int = 0
    """Probes since the last chunk or echo."""

    def next_unasked(self) -> int:
        """The bytes that the first waiting read has yet to ask for. A cancelled one is about to be given up."""
        if not self.waiting or (read := self.waiting[0]).done.done():
            return 0
        return len(read.into) - read.asked


class Puller:
    """The open requests of one process. Peers take turns at the `PullWindow`, and each one's ranges come in order."""

    def __init__(
        self, site: str, send: Callable[[ProcessPair, Lane, Label], None], lane_to: Callable[[ProcessPair], Lane]
    ) -> None:
        """`lane_to` gives the lane on which to ask a peer now."""
        self._site = site
        self._send = send
        self._lane_to = lane_to
        self._peers: dict[ProcessPair, _PullsFromPeer] = {}
        self._busy: set[ProcessPair] = set()  # those with an unfinished read
        self._turns: dict[ProcessPair, None] = {}  # those that may have room in their share, the next first
        self._window = PullWindow()
        self._numbers = itertools.count(1)

    async def read(self, pair: ProcessPair, view: int, transfer: int, offset: int, into: memoryview) -> None:
        """Fill `into`, which is no longer than a chunk may be, with a transfer's bytes from `offset` on."""
        if not into:
            return
        if pair not in self._peers:
            self._peers[pair] = _PullsFromPeer(Prober(lambda: self._probe(pair)))
        loop = asyncio.get_running_loop()
        read = _Read(view, transfer, offset, into, loop.create_future())
        self._peers[pair].waiting.append(read)
        self._busy.add(pair)
        self._turns[pair] = None
        loop.call_soon(self._begin_reads)  # by then the reads that begin with this one have their share
        try:
            await read.done
        finally:
            if read.arrived < len(into):
                self._give_up(pair, read)

    def is_silent(self, pair: ProcessPair) -> bool:
        return pair in self._busy and self._peers[pair].unanswered > 1

    def on_chunk(self, label: Label, frame: IncomingFrame, body: Buffer) -> None:
        """Open a chunk into its place."""
        peer = self._peers.get(frame.pair)
        if peer is None or (pull := peer.pulls.get(label.request)) is None or pull.read.done.done():
            raise StaleFrame(f"a chunk from {frame.pair.site} is no longer wanted")
        if structs.replace(label, kind="pull") != pull.label:
            raise ProtocolError(f"a chunk in {frame.pair.site}'s name is not the one that was asked for")
        read = pull.read
        start = label.offset - read.offset
        frame.open_into(body, read.into[start : start + label.length])
        peer.unanswered = 0
        read.arrived += label.length
        if read.arrived == len(read.into):
            read.done.set_result(None)
        self._window.on_arrived(peer.share, label.length, pull.since, asyncio.get_running_loop().time())
        self._end(frame.pair, [pull])
        self._ask_for_more()

    def on_echo(self, label: Label, frame: IncomingFrame) -> None:
        """A lane keeps order, so what was asked for before the probe will never come."""
        if (peer := self._peers.get(frame.pair)) is None:
            return
        peer.unanswered = 0
        for pull in peer.pulls.values():
            if pull.asked < label.request and ANSWERS[pull.lane] == frame.lane and not pull.read.done.done():
                self._ask(frame.pair, pull)

    def _begin_reads(self) -> None:
        """Each site begins with the peers whose names follow its own, so that they do not all ask the same one."""
        if not any(self._peers[pair].pulls for pair in self._busy):
            self._turns = dict.fromkeys(sorted(self._turns, key=lambda pair: (pair.site < self._site, pair.site)))
        self._ask_for_more()

    def _ask_for_more(self) -> None:
        now = asyncio.get_running_loop().time()
        self._window.share_among(len(self._busy), now)
        while self._turns:
            pair = next(iter(self._turns))
            peer = self._peers[pair]
            paced = self._window.is_paced(now) and self._lane_to(pair) == Lane.DIAL
            length = peer.next_unasked()
            if length and paced:
                length = self._window.paced_length(peer.share, length)
            if length and not self._window.has_room(peer.share, length, paced=paced):
                return
            del self._turns[pair]
            if length:
                self._begin_pull(pair, length, now)
                self._turns[pair] = None

    def _begin_pull(self, pair: ProcessPair, length: int, now: float) -> None:
        peer = self._peers[pair]
        read = peer.waiting[0]
        label = Label("pull", next(self._numbers), read.view, read.transfer, read.offset + read.asked, length)
        read.asked += length
        if read.asked == len(read.into):
            peer.waiting.popleft()
        pull = peer.pulls[label.request] = _Pull(label, read, now)
        self._window.on_asked(peer.share, length, now)
        self._ask(pair, pull)
        peer.prober.arm()

    def _give_up(self, pair: ProcessPair, read: _Read) -> None:
        peer = self._peers[pair]
        if read.asked < len(read.into):
            peer.waiting.remove(read)
        self._end(pair, [pull for pull in peer.pulls.values() if pull.read is read])
        self._ask_for_more()

    def _end(self, pair: ProcessPair, pulls: list[_Pull]) -> None:
        peer = self._peers[pair]
        for pull in pulls:
            del peer.pulls[pull.label.request]
            self._window.on_ended(peer.share, pull.label.length)
        peer.prober.disarm()
        if peer.pulls:
            peer.prober.arm()
        if peer.waiting:
            self._turns[pair] = None
        elif not peer.pulls:
            self._busy.discard(pair)

    def _ask(self, pair: ProcessPair, pull: _Pull) -> None:
        pull.lane = self._lane_to(pair)
        pull.asked = next(self._numbers)
        self._send(pair, pull.lane, pull.label)

    def _probe(self, pair: ProcessPair) -> None:
        peer = self._peers[pair]
        peer.unanswered += 1
        pulls = peer.pulls.values()
        for pull in pulls:
            if pull.lane == Lane.DIAL and self._lane_to(pair) != Lane.DIAL:  # the direct lane is gone
                self._ask(pair, pull)
        for lane in sorted({pull.lane for pull in pulls}):
            self._send(pair, lane, Label("probe", next(self._numbers)))
        self._window.on_overdue(peer.share)
        self._ask_for_more()
