"""Bulk transfer: the receiver pulls sealed chunks, a window at a time, and asks again for those that were lost.

It has no timeout. Moving bytes are progress, and only supervision decides that a peer is dead.
"""

import asyncio
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct, structs

from ..codec import decode_message, encode
from ..errors import Error, ProtocolError
from ..tensors.buffers import Bytes, allocate_shared
from ..tensors.layout import Layout
from ..tensors.packed import CHUNK, WINDOW, Packed
from ..trust.sealing import TAG, Buffer, Incoming, Lane, Pair, Stale
from .lanes import Lanes
from .reliable_stream import Prober
from .send_budget import SendBudget, when_dropped

_ANSWERS = {Lane.RELAY: Lane.RELAY, Lane.DIAL: Lane.LISTEN}


class Label(Struct, frozen=True, array_like=True):
    """What a bulk frame is. As associated data, it ties a chunk to its place."""

    kind: Literal["pull", "chunk", "probe", "echo"]
    request: int
    view: int = 0
    transfer: int = 0
    offset: Annotated[int, Meta(ge=0)] = 0
    length: Annotated[int, Meta(ge=0, le=CHUNK)] = 0


@dataclass(slots=True)
class _Pull:
    label: Label
    into: memoryview
    done: asyncio.Future[None]
    lane: Lane = Lane.RELAY
    asked: int = 0  # when, on the counter that numbers requests and probes


@dataclass
class _Peer:
    prober: Prober
    pulls: dict[int, _Pull] = field(default_factory=dict)


class Transfers:
    def __init__(self, lanes: Lanes, on_moved: Callable[[], None]) -> None:
        self._lanes, self._on_moved = lanes, on_moved
        self._view, self._private = 0, True
        self._offered: dict[tuple[Pair, int], list[Packed]] = {}  # once for each time that it was offered
        self._numbered: weakref.WeakKeyDictionary[Packed, int] = weakref.WeakKeyDictionary()
        self._remotes: weakref.WeakValueDictionary[tuple[Pair, int, int], Remote] = weakref.WeakValueDictionary()
        self._peers: dict[Pair, _Peer] = {}
        self._credit = asyncio.Semaphore(WINDOW)
        self._outflow = SendBudget()
        self._dialled: Counter[str] = Counter()
        self._numbers = itertools.count(1)

    def enter(self, view: int, private: bool) -> None:
        self._view, self._private = view, private
        self._offered.clear()
        self._outflow.clear()
        self._numbered.clear()  # so that a late release from the view before frees nothing

    def on_dialled(self, site: str) -> None:
        """Its new connection must not wait for the chunks that are stuck in a dead one."""
        self._dialled[site] += 1

    def offer(self, pair: Pair, model: Packed) -> int:
        """Keep `model` for that peer alone, until it lets go or the view ends."""
        transfer = self._numbered.setdefault(model, next(self._numbers))
        self._offered.setdefault((pair, transfer), []).append(model)
        return transfer

    def release(self, pair: Pair, transfer: int) -> None:
        if offers := self._offered.pop((pair, transfer), [])[1:]:
            self._offered[pair, transfer] = offers

    def remote(self, layout: Layout, pair: Pair, view: int, transfer: int, release: Callable[[], None]) -> "Remote":
        """A model that is offered again, as for a checkpoint's copy, is not fetched again."""
        if (known := self._remotes.get((pair, view, transfer))) is not None:
            release()
            return known
        made = self._remotes[pair, view, transfer] = Remote(layout, self, pair, view, transfer, release)
        return made

    async def pull(self, pair: Pair, view: int, transfer: int, offset: int, into: Bytes) -> None:
        if view != self._view:
            raise Error(f"this model came from {pair.site} before `run` was last called; only commits survive that")
        if self._private:
            await self._lanes.dial(pair.site)
        async with self._credit:
            if pair not in self._peers:
                self._peers[pair] = _Peer(Prober(lambda: self._probe(pair)))
            peer = self._peers[pair]
            label = Label("pull", next(self._numbers), view, transfer, offset, into.size)
            pull = peer.pulls[label.request] = _Pull(label, into.data, asyncio.get_running_loop().create_future())
            try:
                self._ask(pair, pull)
                peer.prober.arm()
                await pull.done
            finally:
                del peer.pulls[label.request]
                peer.prober.disarm()
                if peer.pulls:
                    peer.prober.arm()

    def receive(self, frame: Incoming, body: Buffer) -> None:
        pair = frame.pair
        label: Label = decode_message(frame.header.label, Label)
        pulls = self._peers[pair].pulls if pair in self._peers else {}
        if label.kind == "chunk":
            self._fill(pulls.get(label.request), label, frame, body)
            return
        frame.open(body)
        if label.kind == "echo":  # a lane keeps order, so what was asked before the probe will never come
            for pull in pulls.values():
                if pull.asked < label.request and _ANSWERS[pull.lane] == frame.lane and not pull.done.done():
                    self._ask(pair, pull)
        elif frame.lane not in _ANSWERS:
            raise ProtocolError(f"{pair.site} made a request on a lane that carries answers")
        elif label.kind == "probe":
            self._answer(pair, _ANSWERS[frame.lane], Label("echo", label.request))
        elif label.view == self._view and (offers := self._offered.get((pair, label.transfer))):
            model = offers[0]
            if label.offset + label.length > model.layout.nbytes:
                raise ProtocolError(f"{pair.site} asked for bytes beyond the end of a model")
            chunk = model.data[label.offset : label.offset + label.length]
            self._answer(pair, _ANSWERS[frame.lane], structs.replace(label, kind="chunk"), chunk.data)

    def _fill(self, pull: _Pull | None, label: Label, frame: Incoming, body: Buffer) -> None:
        if pull is None or pull.done.done():
            raise Stale(f"a chunk from {frame.pair.site} is no longer wanted")
        if structs.replace(label, kind="pull") != pull.label:
            raise ProtocolError(f"a chunk in {frame.pair.site}'s name is not the one that was asked for")
        frame.open_into(body, pull.into)
        pull.done.set_result(None)
        self._on_moved()

    def _lane(self, pair: Pair) -> Lane:
        return Lane.DIAL if self._private and self._lanes.is_direct(pair.site) else Lane.RELAY

    def _ask(self, pair: Pair, pull: _Pull) -> None:
        pull.lane, pull.asked = self._lane(pair), next(self._numbers)
        self._send(pair, pull.lane, pull.label)

    def _probe(self, pair: Pair) -> None:
        pulls = self._peers[pair].pulls.values()
        for pull in pulls:
            if pull.lane == Lane.DIAL and self._lane(pair) != Lane.DIAL:  # the direct lane is gone
                self._ask(pair, pull)
        for lane in sorted({pull.lane for pull in pulls}):
            self._send(pair, lane, Label("probe", next(self._numbers)))

    def _answer(self, pair: Pair, lane: Lane, label: Label, chunk: Buffer = b"") -> None:
        route = pair, lane, self._dialled[pair.site] if lane == Lane.LISTEN else 0
        self._outflow.put(route, len(chunk) + TAG, partial(self._send, pair, lane, label, chunk))

    def _send(self, pair: Pair, lane: Lane, label: Label, chunk: Buffer = b"", into: memoryview | None = None) -> None:
        self._lanes.send(lane, pair.site, *pair.seal(lane, encode(label), chunk, self._private, into))


class Remote:
    """A model that a peer has offered. The peer keeps it until it is loaded here, or this object is dropped."""

    def __init__(
        self, layout: Layout, transfers: Transfers, pair: Pair, view: int, transfer: int, release: Callable[[], None]
    ) -> None:
        self.layout = layout
        self._transfers, self._place = transfers, (pair, view, transfer)
        self._loaded: Packed | None = None
        self._loading = asyncio.Lock()
        self._readers = 0
        self._release = when_dropped(self, release)

    async def read(self, offset: int, length: int) -> Bytes:
        if self._loaded is not None:
            return await self._loaded.read(offset, length)
        into = np.empty(length, np.uint8)
        self._readers += 1
        try:
            await self._transfers.pull(*self._place, offset, into)
        finally:
            self._readers -= 1
        return into

    async def load(self) -> Packed:
        async with self._loading:
            if self._loaded is None:
                data = allocate_shared(self.layout.nbytes)
                offsets = iter(range(0, data.size, CHUNK))

                async def pull_some() -> None:
                    for offset in offsets:
                        await self._transfers.pull(*self._place, offset, data[offset : offset + CHUNK])

                try:
                    async with asyncio.TaskGroup() as group:
                        for _ in range(min(WINDOW, data.size // CHUNK + 1)):
                            group.create_task(pull_some())
                except* Error as errors:
                    raise errors.exceptions[0] from None
                self._loaded = Packed(self.layout, data)
                if not self._readers:
                    self._release()
        return self._loaded
