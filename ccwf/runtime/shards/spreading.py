"""Getting one site's model to all sites, with each byte leaving that site only once."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

from ...errors import Error, ProtocolError
from ...tensors.average import Offload
from ...tensors.buffers import allocate_shared
from ...tensors.frozen.split_model import SplitSource, changing_part
from ...tensors.layout import Range
from ...tensors.model import Model, model_of, source_of
from ...tensors.packed import Packed, Source
from ...tensors.shards.dealing import ShardSource, as_model, cut, deal, fetch_piece
from ..messenger import Messenger
from .agreed_models import model_digest
from .one_process import needs_no_sharing
from .outline import describe_model, outline_of

MIN_SPREAD = 2**20  # bytes. Up to this size, the messages between all sites cost more than the sender's link saves

# A workflow's own topics are reprs of tuples, so these never clash with them.
_FIRST = "starting model"
_PIECE = "piece of the starting model"


class Spreading:
    """One site's part in spreading a model: `sender` gives each other site a shard, and those pass theirs on."""

    def __init__(self, messenger: Messenger, sites: Sequence[str], sender: str, offload: Offload) -> None:
        self._messenger = messenger
        self._sites = sites
        self._sender = sender
        self._receivers = [site for site in sites if site != sender]
        self._offload = offload

    async def hand_out(self, model: Packed) -> None:
        messenger = self._messenger
        own = changing_part(model)
        by_reference = needs_no_sharing(messenger, self._sites, model.layout.nbytes)
        if own.layout.nbytes <= MIN_SPREAD or len(self._receivers) < 2 or by_reference:
            await messenger.send(self._receivers, _FIRST, model_of(model), "the model")
            return
        digest = await self._offload(model_digest, model)
        for site, pieces in zip(self._receivers, deal(own.layout, len(self._receivers)), strict=True):
            shard = model_of(await cut(own, pieces)) if pieces else None
            await messenger.send([site], _FIRST, (describe_model(model), digest, shard), "the model")

    async def announcement(self) -> Any:
        """Wait for the sender's message, which `receive` takes."""
        return (await self._messenger.take(_FIRST, self._sender))[1]

    async def receive(self, announcement: Any) -> Source:
        """Return the model. The sender's digest shows that no site has changed the shard that it passed on."""
        if isinstance(announcement, Model):
            return source_of(announcement)
        described, digest, shard = announcement
        outline = outline_of(described)
        layout = (outline.changing if isinstance(outline, SplitSource) else outline).layout
        data = allocate_shared(layout.nbytes)
        site = self._messenger.site
        others = [other for other in self._receivers if other != site]

        async def pass_on(pieces: Sequence[Range]) -> None:
            source = ShardSource(layout, pieces, source_of(shard))
            reads = deque((piece, group.create_task(source.read(piece.offset, piece.length))) for piece in pieces)
            while reads:
                piece, read = reads.popleft()
                place = data[piece.offset : piece.offset + piece.length]
                place[...] = await read
                await self._messenger.send(others, _PIECE, model_of(as_model(place)), "the model")

        async def fetch(piece: Range, offered: Any) -> None:
            if not isinstance(offered, Model):
                raise ProtocolError("a peer sent something other than a part of the model")
            await fetch_piece(source_of(offered), data[piece.offset : piece.offset + piece.length])

        async def gather(owner: str, pieces: Sequence[Range]) -> None:
            for piece in pieces:
                group.create_task(fetch(piece, (await self._messenger.take(_PIECE, owner))[1]))

        async with asyncio.TaskGroup() as group:
            for owner, pieces in zip(self._receivers, deal(layout, len(self._receivers)), strict=True):
                if pieces:
                    group.create_task(pass_on(pieces) if owner == site else gather(owner, pieces))
        model = Packed(layout, data)
        if isinstance(outline, SplitSource):
            model = await SplitSource(outline.layout, model, outline.frozen, outline.digest).load()
        if await self._offload(model_digest, model) != digest:
            raise Error(f"the model that the sites passed on is not the one that {self._sender} sent")
        return model
