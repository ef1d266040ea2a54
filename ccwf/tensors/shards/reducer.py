"""One site's arithmetic in an average that is shared among owners."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from ..average import BLOCK, AveragingPass, Block, Floats, Offload, Rule, Term
from ..buffers import LARGE, Bytes
from ..layout import ITEM_SIZES, Layout, Range, TensorError, is_float
from ..packed import Packed, Source, Weights, pack_arrays
from .dealing import as_model, deal, fetch_piece

MAX_WAITING = 16  # pieces of float64 numbers that are being fetched, or wait for the strategy's step


class ShardReducer(AveragingPass):
    """A pass that reads only this site's shard of the updates, and gets the rest of the result from the other owners.

    It does the arithmetic of `average` on each number, so the result has the same bytes for any number of shards.

    A reduced piece is normally the new model's own bytes. If the rule takes a step from the old model, every site has
    to take that step itself, to keep the rule's state. The piece then holds the float64 numbers that go into the step.
    """

    def __init__(
        self, sites: Sequence[str], layout: Layout, rule: Rule | None, base: Packed | None, scales: Floats | None
    ) -> None:
        """`sites` are those whose updates count, and `scales` what `clip_norm` multiplies their changes by."""
        super().__init__(len(sites), layout, rule, base, scales, check=False)
        self._measures = False
        self._piece: Weights = {}
        self._waiting = asyncio.Semaphore(MAX_WAITING)  # a fast link would else pile up the whole model in float64
        self._placing = asyncio.Lock()  # a strategy is applied to one range at a time

    def shards(self, owners: int) -> list[list[Range]]:
        """Each owner's pieces. Under `clip_norm` they are whole blocks, whose squares are added in a fixed order."""
        return deal(self._layout, owners, self._size, grain=1 if self._scales is None else BLOCK)

    async def measure(self, terms: Sequence[Term], pieces: Sequence[Range], offload: Offload) -> list[list[float]]:
        """Return for each update the squared length of its change in each block of these pieces."""
        self._measures = True
        async with aclosing(self._reduce_ranges(terms, pieces, offload)) as finished:
            async for _ in finished:
                pass
        return self.squares

    async def reduce(
        self, terms: Sequence[Term], pieces: Sequence[Range], offload: Offload
    ) -> AsyncGenerator[Packed, None]:
        """Yield each piece as soon as it is reduced, in the form that `place` takes."""
        async with aclosing(self._reduce_ranges(terms, pieces, offload)) as finished:
            async for piece in finished:
                if self._needs_step(piece):
                    reduced = pack_arrays(self._piece)
                    self._piece = {}
                    yield reduced
                else:
                    yield as_model(self._bytes_of(piece))

    async def place(self, piece: Range, reduced: Source, offload: Offload, *, is_own: bool) -> None:
        """Fetch a piece that its owner has reduced, and write it into the new model."""
        if self._needs_step(piece):
            async with self._waiting:
                arrays = (await reduced.load()).views()
                async with self._placing:
                    if self._data.size >= LARGE:
                        await offload(self._step, piece, arrays)
                    else:
                        self._step(piece, arrays)
        elif not is_own:
            await fetch_piece(reduced, self._bytes_of(piece))

    def _finish(self, block: Block) -> None:
        if self._measures:
            return
        if not self._needs_step(block.place):
            super()._finish(block)
            return
        numbers, replaced = self._reduced(block)
        self._piece[f"numbers {block.span.start}"] = np.array(numbers, np.float64)
        if replaced is not None:
            self._piece[f"replaced {block.span.start}"] = replaced
            self._piece[f"kept {block.span.start}"] = block.out

    @np.errstate(all="ignore")  # what overflows is refused by name
    def _step(self, piece: Range, arrays: Weights) -> None:
        def array(name: str, block: Block, dtype: Any) -> Any:
            found = arrays.get(f"{name} {block.span.start}")
            if found is None or found.shape != block.out.shape or found.dtype != dtype:
                raise TensorError("a peer sent a part of a model that has the wrong size")
            return found

        count = piece.length // ITEM_SIZES[piece.dtype]
        for start in range(0, count, BLOCK):
            block = self._block(piece, slice(start, min(start + BLOCK, count)))
            replaced = None
            if block.kept is not None:
                replaced = array("replaced", block, np.bool_)
                block.out[...] = array("kept", block, block.out.dtype)
            self._write(block, array("numbers", block, np.float64).copy(), replaced)  # a strategy may write to them

    def _needs_step(self, piece: Range) -> bool:
        return self._rule is not None and self._rule.takes_steps and is_float(piece.dtype)

    def _bytes_of(self, piece: Range) -> Bytes:
        return self._data[piece.offset : piece.offset + piece.length]
