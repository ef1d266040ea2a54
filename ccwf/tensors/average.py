"""Combining updates range by range, in memory that does not grow with their number."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import SiteError
from .buffers import LARGE, Bytes, allocate
from .layout import ITEM_SIZES, Layout, Range, TensorError, is_float, numpy_dtype
from .packed import CHUNK, Packed, Source, check_finite

Floats: TypeAlias = NDArray[np.float64]
Offload: TypeAlias = Callable[..., Awaitable[Any]]
"""Calls a function off the loop, as `asyncio.to_thread` does."""
BUDGET = 32 * 2**20  # bytes for one range of all updates, where a rule needs them side by side
BATCH = 4 * CHUNK  # bytes of updates that are summed in one go
AHEAD = 2  # batches that are on their way meanwhile
BLOCK = 2**17  # elements that are widened and summed at a time, so that they stay in the processor's cache


class Term(NamedTuple):
    site: str
    source: Source
    weight: float


class RefusedUpdate(SiteError):
    def __init__(self, site: str, reason: str) -> None:
        super().__init__(site, f"the update of {site} was refused: {reason}")
        self.reason = reason


class Rule(Protocol):
    """What stands in for the plain mean. Ranges come in order, and each once unless the whole pass starts over."""

    side_by_side: bool

    def reduce(self, updates: Floats, weights: Floats) -> Floats: ...

    def apply(self, part: Range, reduced: Floats) -> Floats: ...


async def average(
    terms: Sequence[Term],
    base: Packed | None = None,
    rule: Rule | None = None,
    clip_norm: float | None = None,
    offload: Offload = asyncio.to_thread,
) -> Packed:
    """Sums in float64 in the order of `terms`, so the order in which bytes arrive cannot change the result.

    With `clip_norm`, each update's change from `base` is scaled down to that length. The lengths are measured here
    and not taken on trust, so a round in which any is too long reads the updates twice.
    """
    layout = base.layout if base else _usual_layout([term.source.layout for term in terms])
    for term in terms:
        if difference := layout.difference(term.source.layout):
            raise RefusedUpdate(term.site, difference)
    if base is None or clip_norm is None:
        return await _Pass(terms, layout, rule).run(offload)
    first = _Pass(terms, layout, rule, base, np.ones(len(terms)), check=False)
    result, norms = await first.run(offload), np.sqrt(first.squares)
    if (norms > clip_norm).any():
        del result, first
        return await _Pass(terms, layout, rule, base, clip_norm / np.maximum(norms, clip_norm)).run(offload)
    result.check_finite()
    return result


def _usual_layout(layouts: Sequence[Layout]) -> Layout:
    """So that the odd one out is refused, even if it is the first."""
    if not any(layouts[0].difference(other) for other in layouts):
        return layouts[0]
    counts = Counter(frozenset(layout.tensors) for layout in layouts)
    return max(layouts, key=lambda layout: counts[frozenset(layout.tensors)])


class _Pass:
    """It takes the first range of every term, then the second of every term, and so on."""

    def __init__(
        self,
        terms: Sequence[Term],
        layout: Layout,
        rule: Rule | None,
        base: Packed | None = None,
        scales: Floats | None = None,
        check: bool = True,
    ) -> None:
        self._terms, self._layout, self._rule, self._base, self._scales = terms, layout, rule, base, scales
        self._check, self._weights = check, np.array([term.weight for term in terms], np.float64)
        self._stacked = rule is not None and rule.side_by_side
        self._size = min(CHUNK, max(BUDGET // (64 * len(terms)), 1) * 8) if self._stacked else CHUNK
        self._data = allocate(layout.nbytes)
        widest = max((part.length // ITEM_SIZES[part.dtype] for part in layout.ranges(self._size)), default=0)
        self._sums, self._differs, self._scratch = np.empty(widest), np.empty(widest, np.bool_), np.empty(BLOCK)
        self._rows = np.empty((len(terms) * self._stacked, widest))
        self.squares = np.zeros(len(terms))

    async def run(self, offload: Offload) -> Packed:
        """A large model is summed in a thread, while the loop fetches and opens the next ranges."""
        async with aclosing(_read_ahead([term.source for term in self._terms], self._layout, self._size)) as batches:
            async for batch in batches:
                await offload(self._take, *batch) if self._data.size >= LARGE else self._take(*batch)
        return Packed(self._layout, self._data, self._check)

    @np.errstate(all="ignore")  # what overflows is refused by name
    def _take(self, part: Range, first: int, pieces: Sequence[Bytes]) -> None:
        """`pieces` are that range of the terms from `first` on."""
        out = self._data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
        updates = {index: piece.view(out.dtype) for index, piece in enumerate(pieces, first)}
        for start in range(0, out.size, BLOCK):
            span = slice(start, min(start + BLOCK, out.size))
            block = Range(part.offset + start * out.itemsize, (span.stop - start) * out.itemsize, part.dtype)
            if first == 0:
                self._sums[span] = 0
            for index, values in updates.items():
                self._add(index, values[span], block, span, out[span])
            # NaN and infinity outlast a sum, so one look at it spares a look at every term.
            if is_float(part.dtype) and (self._stacked or not np.isfinite(self._sums[span]).all()):
                for index, values in updates.items():
                    self._check_term(index, values[span], block)
            if first + len(pieces) == len(self._terms):
                self._finish(block, span, out[span])

    def _add(self, index: int, values: NDArray[Any], block: Range, span: slice, out: NDArray[Any]) -> None:
        if is_float(block.dtype):
            values = self._clipped(index, values, block)
        elif index == 0:
            out[...], self._differs[span] = values, False
        else:
            self._differs[span] |= out != values
        if self._stacked:
            self._rows[index, span] = values
        else:
            scratch, sums = self._scratch[: values.size], self._sums[span]
            scratch[...] = values
            scratch *= self._terms[index].weight
            sums += scratch

    def _clipped(self, index: int, values: NDArray[Any], block: Range) -> NDArray[Any]:
        if self._base is None or self._scales is None:
            return values
        before = self._base.data[block.offset : block.offset + block.length].view(values.dtype).astype(np.float64)
        change = values.astype(np.float64) - before
        self.squares[index] += np.square(change).sum()
        return values if self._scales[index] == 1 else before + self._scales[index] * change

    def _check_term(self, index: int, values: NDArray[Any], block: Range) -> None:
        try:
            check_finite(values, self._layout, block.offset)
        except TensorError as error:
            raise RefusedUpdate(self._terms[index].site, str(error)) from None

    def _finish(self, block: Range, span: slice, out: NDArray[Any]) -> None:
        sums = self._sums[span]
        if self._rule is not None and self._stacked:
            sums[...] = self._rule.reduce(self._rows[:, span], self._weights)
        else:
            sums /= self._weights.sum()
        if is_float(block.dtype):
            out[...] = sums if self._rule is None else self._rule.apply(block, sums)
            if self._check:
                check_finite(out, self._layout, block.offset)
            return
        # Integers on which all sites agree are kept: float64 cannot hold every 64-bit seed or hash.
        np.rint(sums, out=sums)
        if out.itemsize == 8:
            np.minimum(sums, np.nextafter(float(np.iinfo(out.dtype).max), 0), out=sums)
        np.copyto(out, sums, casting="unsafe", where=self._differs[span])


async def _read_ahead(
    sources: Sequence[Source], layout: Layout, size: int
) -> AsyncGenerator[tuple[Range, int, list[Bytes]], None]:
    """Yield each range, of a few sources at a time, with the next batches already on their way."""
    batches: deque[tuple[Range, int, list[asyncio.Task[Bytes] | Bytes]]] = deque()
    count = max(BATCH // max(min(size, layout.nbytes), 1), 1)

    def read(source: Source, part: Range) -> asyncio.Task[Bytes] | Bytes:
        if isinstance(source, Packed):
            return source.data[part.offset : part.offset + part.length]
        return asyncio.create_task(source.read(part.offset, part.length))

    async def oldest() -> tuple[Range, int, list[Bytes]]:
        part, first, reads = batches[0]
        pieces = [await read if isinstance(read, asyncio.Task) else read for read in reads]
        batches.popleft()
        return part, first, pieces

    try:
        for part in layout.ranges(size):
            for first in range(0, len(sources), count):
                batches.append((part, first, [read(source, part) for source in sources[first : first + count]]))
                if len(batches) > AHEAD:
                    yield await oldest()
        while batches:
            yield await oldest()
    finally:
        tasks = [read for _, _, reads in batches for read in reads if isinstance(read, asyncio.Task)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
