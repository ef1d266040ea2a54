"""Bulk transfer: a process offers models to its peers, which pull them in sealed chunks.

It has no timeout. Moving bytes are progress, and only supervision decides that a peer is dead.
"""

import asyncio
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec import structs

from ..codec import decode_message, encode
from ..errors import Error, ProtocolError
from ..tensors.buffers import Bytes, allocate_shared, page_out
from ..tensors.layout import Layout
from ..tensors.packed import CHUNK, WINDOW, Packed
from ..trust.sealing import TAG, Buffer, IncomingFrame, Lane, ProcessPair
from .lanes import Lanes
from .puller import ANSWERS, Label, Puller
from .send_budget import SendBudget, when_dropped
from .witness import Witness

_NO_CHUNK: Bytes = np.empty(0, np.uint8)


class _OfferedModel(NamedTuple):
    """A model that waits for a peer to pull it, and the witness of the message that offered it."""

    model: Packed
    witness: Witness | None


class Transfers:
    """Both sides of a process's bulk transfer: it serves the models that it has offered, and pulls its peers'."""

    def __init__(self, site: str, lanes: Lanes, on_moved: Callable[[], None]) -> None:
        self._lanes = lanes
        self._on_moved = on_moved
        self._view = 0
        self._private = True
        self._offered: dict[tuple[ProcessPair, int], list[_OfferedModel]] = {}  # one for each offer
        self._numbered: weakref.WeakKeyDictionary[Packed, int] = weakref.WeakKeyDictionary()
        self._remotes: weakref.WeakValueDictionary[tuple[ProcessPair, int, int], RemoteModel] = (
            weakref.WeakValueDictionary()
        )
        self._puller = Puller(site, self._send, self._lane)
        self._send_budget = SendBudget()  # limits the chunks that it has sealed for others
        self._dialled: Counter[str] = Counter()
        self._numbers = itertools.count(1)

    def enter(self, view: int, private: bool) -> None:
        """Go on to `view`, and withdraw all earlier offers."""
        self._view = view
        self._private = private
        self._offered.clear()
        self._send_budget.clear()
        self._numbered.clear()  # so that a late release from the view before frees nothing

    def on_dialled(self, site: str) -> None:
        """Treat the site's new connection as a new route, so that it does not wait for chunks stuck in a dead one."""
        self._dialled[site] += 1

    def is_silent(self, pair: ProcessPair) -> bool:
        return self._puller.is_silent(pair)

    def offer(self, pair: ProcessPair, model: Packed, witness: Witness | None = None) -> int:
        """Keep `model` for that peer alone, until it releases it or the view ends. Returns the transfer's number."""
        transfer = self._numbered.setdefault(model, next(self._numbers))
        self._offered.setdefault((pair, transfer), []).append(_OfferedModel(model, witness))
        return transfer

    def release(self, pair: ProcessPair, transfer: int) -> None:
        """Withdraw one offer of that transfer. The first stays longest, so that one witness sees all the chunks."""
        if offers := self._offered.pop((pair, transfer), [])[:-1]:
            self._offered[pair, transfer] = offers

    def remote(
        self, layout: Layout, pair: ProcessPair, view: int, transfer: int, release: Callable[[], None]
    ) -> "RemoteModel":
        """Return the model that a peer offers. If it is offered again, as for a checkpoint, it is fetched only once."""
        if (known := self._remotes.get((pair, view, transfer))) is not None:
            release()
            return known
        model = RemoteModel(layout, self, pair, view, transfer, release)
        self._remotes[pair, view, transfer] = model
        return model

    async def pull(self, pair: ProcessPair, view: int, transfer: int, offset: int, into: Bytes) -> None:
        """Fetch the bytes from `offset` on that fill `into`, which is no longer than a chunk may be."""
        if view != self._view:
            raise Error(f"this model came from {pair.site} before `run` was last called; only commits survive that")
        if self._private:
            await self._lanes.dial(pair.site)
        await self._puller.read(pair, view, transfer, offset, into.data)

    def receive(self, frame: IncomingFrame, body: Buffer) -> None:
        """Take a bulk frame: a chunk or an echo for our requests, or a peer's request."""
        pair = frame.pair
        label: Label = decode_message(frame.header.label, Label)
        if label.kind == "chunk":
            self._puller.on_chunk(label, frame, body)
            self._on_moved()
            return
        frame.open(body)
        if label.kind == "echo":
            self._puller.on_echo(label, frame)
        elif frame.lane not in ANSWERS:
            raise ProtocolError(f"{pair.site} made a request on a lane that carries answers")
        elif label.kind == "probe":
            self._answer(pair, ANSWERS[frame.lane], Label("echo", label.request))
        elif label.view == self._view and (offers := self._offered.get((pair, label.transfer))):
            model, witness = offers[0]
            if label.offset + label.length > model.layout.nbytes:
                raise ProtocolError(f"{pair.site} asked for bytes beyond the end of a model")
            if witness is not None:
                witness.before_chunk(model, label.length)
            chunk = model.chunk(label.offset, label.length)
            self._answer(pair, ANSWERS[frame.lane], structs.replace(label, kind="chunk"), chunk)

    def _lane(self, pair: ProcessPair) -> Lane:
        return Lane.DIAL if self._private and self._lanes.is_direct(pair.site) else Lane.RELAY

    def _answer(self, pair: ProcessPair, lane: Lane, label: Label, chunk: Bytes = _NO_CHUNK) -> None:
        connection = self._dialled[pair.site] if lane == Lane.LISTEN else 0
        route = (pair, lane, connection)
        self._send_budget.put(route, len(chunk) + TAG, partial(self._send, pair, lane, label, chunk))

    def _send(
        self, pair: ProcessPair, lane: Lane, label: Label, chunk: Bytes = _NO_CHUNK, into: memoryview | None = None
    ) -> None:
        """Seal a frame and send it. Every chunk of a model leaves the process here."""
        header, body = pair.seal(lane, encode(label), chunk.data, hidden=self._private, into=into)
        page_out(chunk)
        self._lanes.send(lane, pair.site, header, body)


class RemoteModel:
    """A model that a peer has offered. The peer keeps it until it is loaded here, or this object is dropped."""

    def __init__(
        self,
        layout: Layout,
        transfers: Transfers,
        pair: ProcessPair,
        view: int,
        transfer: int,
        release: Callable[[], None],
    ) -> None:
        self.layout = layout
        self._transfers = transfers
        self._place = (pair, view, transfer)
        self._loaded: Packed | None = None
        self._loading = asyncio.Lock()
        self._readers = 0
        self._release = when_dropped(self, release)

    async def read(self, offset: int, length: int) -> Bytes:
        if self._loaded is not None:
            return await self._loaded.read(offset, length)
        into = np.empty(length, np.uint8)
        await self.read_into(offset, into)
        return into

    async def read_into(self, offset: int, into: Bytes) -> None:
        """Fill `into` with the bytes from `offset` on. They are opened straight into it."""
        if self._loaded is not None:
            into[...] = await self._loaded.read(offset, into.size)
            return
        self._readers += 1
        try:
            await self._transfers.pull(*self._place, offset, into)
        finally:
            self._readers -= 1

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
