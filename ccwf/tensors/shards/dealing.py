"""Cutting a model into shards, and each shard into pieces."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from ..buffers import Bytes
from ..layout import ITEM_SIZES, Layout, Range, Tensor, TensorError
from ..packed import CHUNK, Packed, Source

PIECES = 4  # of a shard, so that the first ones are gathered while the last ones' updates still arrive
MIN_PIECE = 2**19  # bytes. Each piece costs a message to every site


def deal(layout: Layout, owners: int, size: int = CHUNK, grain: int = 1) -> list[list[Range]]:
    """For each owner, the consecutive pieces of its shard. The shards have about the same size, and may be empty.

    Every piece lies within one of `layout.ranges(size)`, and starts a multiple of `grain` numbers into it.
    """
    total = layout.nbytes
    longest = max(_rounded_up_ratio(total, owners * PIECES), MIN_PIECE)
    shards: list[list[Range]] = [[] for _ in range(owners)]
    for part in layout.ranges(size):
        step = grain * ITEM_SIZES[part.dtype]
        offset = part.offset
        end = part.offset + part.length
        while offset < end:
            owner = offset * owners // total
            wanted = min(_rounded_up_ratio((owner + 1) * total, owners) - offset, longest)
            length = min(_rounded_up_ratio(wanted, step) * step, end - offset)
            shards[owner].append(Range(offset, length, part.dtype))
            offset += length
    return shards


def as_model(data: Bytes) -> Packed:
    """Some of a model's bytes as a model of their own. A peer that is offered that can read no others."""
    return Packed(Layout([Tensor("bytes", "uint8", (data.size,))]), data)


async def cut(model: Source, pieces: Sequence[Range]) -> Packed:
    """The shard of a model that is here. It is not copied if `model` is one buffer."""
    return as_model(await model.read(pieces[0].offset, length_of(pieces)))


def length_of(pieces: Sequence[Range]) -> int:
    return sum(piece.length for piece in pieces)


def _check_length(received: Source, length: int) -> None:
    """Refuse what a peer sends in the place of `as_model`'s, unless it has `length` bytes."""
    if received.layout.tensors != (Tensor("bytes", "uint8", (length,)),):
        raise TensorError("a peer sent a part of a model that has the wrong size")


@runtime_checkable
class _FillsBuffers(Protocol):
    """A `Source` that can put its bytes where they are wanted, which saves a copy."""

    async def read_into(self, offset: int, into: Bytes) -> None: ...


async def fetch_piece(offered: Source, place: Bytes) -> None:
    """Fill `place` with the piece that a peer offers."""
    _check_length(offered, place.size)
    if isinstance(offered, _FillsBuffers):
        await offered.read_into(0, place)
    else:
        place[...] = await offered.read(0, place.size)


class ShardSource:
    """One shard of an update, which is read at the offsets of the whole `layout`."""

    def __init__(self, layout: Layout, pieces: Sequence[Range], shard: Source) -> None:
        _check_length(shard, length_of(pieces))
        self.layout = layout
        self._start = pieces[0].offset
        self._shard = shard

    async def read(self, offset: int, length: int) -> Bytes:
        return await self._shard.read(offset - self._start, length)

    async def load(self) -> Packed:
        raise TensorError("only a shard of this update is here")


def _rounded_up_ratio(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
