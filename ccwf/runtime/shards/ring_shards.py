"""The shards of a vector of integers: what a site offers, what an owner makes of the offers, and where that goes."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np

from ...tensors.average import Offload, read_ahead
from ...tensors.buffers import Bytes
from ...tensors.fixed_point.new_model import NewModel
from ...tensors.fixed_point.vector import SiteIntegers
from ...tensors.layout import ITEM_SIZES, Layout, Range
from ...tensors.packed import ComputedBytes, Packed, Source
from ...tensors.shards.dealing import as_model, fetch_piece, length_of
from ..sums.rings import Ring
from .summing import Masking

MAX_WAITING_BYTES = 32 * 2**20  # of summed pieces that are being fetched, or wait to be placed


def ring_of(part: Range) -> Ring:
    return Ring(8 * ITEM_SIZES[part.dtype])


def offered_shard(integers: SiteIntegers | None, pieces: Sequence[Range], masking: Masking | None) -> Packed:
    """A shard of this site's vector, or of zeros. Each range is encoded and masked when its owner pulls it."""
    return ComputedBytes(length_of(pieces), _ShardEncoder(integers, pieces, masking).read)


class _ShardEncoder:
    """The source of an offered shard's bytes. It keeps the rest of the last block, which is usually pulled next."""

    def __init__(self, integers: SiteIntegers | None, pieces: Sequence[Range], masking: Masking | None) -> None:
        self._integers = integers
        self._pieces = pieces
        self._masking = masking
        self._rest = np.empty(0, np.uint8)
        self._rest_start = 0

    def read(self, offset: int, length: int) -> Bytes:
        start = self._pieces[0].offset + offset
        stop = start + length
        known = self._rest[start - self._rest_start :][:length] if start >= self._rest_start else self._rest[:0]
        if known.size == length:
            return known
        end = stop if self._integers is None else self._integers.end_of_block(stop - 1)
        fresh, rest = np.split(self._compute(start + known.size, end), [length - known.size])
        self._rest = rest.copy()
        self._rest_start = stop
        return np.concatenate([known, fresh]) if known.size else fresh

    def _compute(self, start: int, stop: int) -> Bytes:
        """The masked bytes from `start` to at least `stop`, or to the end of the shard."""
        parts = [part for piece in self._pieces if (part := _whole_integers(piece, start, stop)).length > 0]
        first = parts[0].offset
        size = length_of(parts)
        data = np.zeros(size, np.uint8) if self._integers is None else self._integers.read(first, size)
        if self._masking is not None:
            for part in parts:
                self._masking.apply(data[part.offset - first :][: part.length], ring_of(part), part.offset)
        return data[start - first :]


def _whole_integers(piece: Range, start: int, stop: int) -> Range:
    """The part of `piece` from byte `start` to `stop`, widened so that it cuts no integer, whatever a peer asks for."""
    size = ITEM_SIZES[piece.dtype]
    start = max(start - start % size, piece.offset)
    stop = min(stop + -stop % size, piece.offset + piece.length)
    return Range(start, stop - start, piece.dtype)


async def add_shards(shards: Sequence[Source], pieces: Sequence[Range]) -> AsyncGenerator[Packed, None]:
    """At an owner: yield the sum of each piece as soon as all sites' integers for it have come."""
    total = np.empty(0, np.uint8)
    async with aclosing(read_ahead(shards, pieces)) as batches:
        async for piece, first, parts in batches:
            if first == 0:
                total = np.zeros(piece.length, np.uint8)
            for part in parts:
                ring_of(piece).add(total, part)
            if first + len(parts) == len(shards):
                yield as_model(total)


def add_vector(total: Bytes, layout: Layout, integers: SiteIntegers, size: int) -> None:
    """Add all of one site's integers to `total`, `size` bytes at a time."""
    for part in layout.ranges(size):
        ring_of(part).add(total[part.offset :][: part.length], integers.read(part.offset, part.length))


class SumPlacer:
    """The `PiecePlacer` of a round in integers. It fetches summed pieces, and has them written one at a time."""

    def __init__(self, model: NewModel, longest_piece: int) -> None:
        self._model = model
        self._waiting = asyncio.Semaphore(max(MAX_WAITING_BYTES // longest_piece, 1))
        self._placing = asyncio.Lock()

    async def place(self, piece: Range, reduced: Source, offload: Offload, *, is_own: bool) -> None:
        async with self._waiting:
            sums = np.empty(piece.length, np.uint8)
            await fetch_piece(reduced, sums)
            async with self._placing:
                await offload(self._model.place, piece.offset, sums)
