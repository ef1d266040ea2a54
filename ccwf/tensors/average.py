"""Combining updates range by range, in memory that does not grow with their number."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import SiteError
from .buffers import LARGE, Bytes, allocate
from .layout import Layout, Range, TensorError, is_float, numpy_dtype
from .packed import CHUNK, WINDOW, Packed, Source, check_finite

Floats: TypeAlias = NDArray[np.float64]
_Piece: TypeAlias = tuple[Range, int, Bytes]  # a range of the term with that index
Offload: TypeAlias = Callable[..., Awaitable[Any]]
"""Calls a function off the loop, as `asyncio.to_thread` does."""
BUDGET = 32 * 2**20  # bytes for one range of all updates, where a rule needs them side by side
BATCH = 4  # pieces that go to the thread together
BLOCK = 16_384  # elements that are widened and summed at a time, so that they stay in the processor's cache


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
        self._data, self._scratch = allocate(layout.nbytes), np.empty(BLOCK)
        self.squares = np.zeros(len(terms))

    async def run(self, offload: Offload) -> Packed:
        """A large model's pieces are summed in a thread, while the loop fetches and opens the next ones."""
        wanted = ((part, index) for part in self._layout.ranges(self._size) for index in range(len(self._terms)))
        async with aclosing(_read_ahead(self._terms, wanted)) as batches:
            async for batch in batches:
                await offload(self._take, batch) if self._data.size >= LARGE else self._take(batch)
        return Packed(self._layout, self._data)

    @np.errstate(all="ignore")  # what overflows is refused by name
    def _take(self, pieces: Iterable[_Piece]) -> None:
        for part, index, data in pieces:
            out = self._data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
            values, floats = data.view(out.dtype), is_float(part.dtype)
            if index == 0:
                self._sums, self._rows = np.zeros(out.size), np.empty((len(self._terms) * self._stacked, out.size))
                self._differs = np.zeros(0 if floats else out.size, np.bool_)
            if floats:
                values = self._checked(index, part, values)
            elif index == 0:
                out[...] = values
            else:
                self._differs |= out != values
            if self._stacked:
                self._rows[index] = values
            else:
                self._add(values, self._terms[index].weight)
            if index == len(self._terms) - 1:
                self._finish(part, out)

    def _finish(self, part: Range, out: NDArray[Any]) -> None:
        sums = self._sums
        if self._rule is not None and self._stacked:
            sums[...] = self._rule.reduce(self._rows, self._weights)
        else:
            sums /= self._weights.sum()
        if is_float(part.dtype):
            out[...] = sums if self._rule is None else self._rule.apply(part, sums)
            if self._check:
                check_finite(out, self._layout, part.offset)
            return
        # Integers on which all sites agree are kept: float64 cannot hold every 64-bit seed or hash.
        np.rint(sums, out=sums)
        if out.itemsize == 8:
            np.minimum(sums, np.nextafter(float(np.iinfo(out.dtype).max), 0), out=sums)
        np.copyto(out, sums, casting="unsafe", where=self._differs)

    def _checked(self, index: int, part: Range, values: NDArray[Any]) -> NDArray[Any]:
        try:
            check_finite(values, self._layout, part.offset)
        except TensorError as error:
            raise RefusedUpdate(self._terms[index].site, str(error)) from None
        if self._base is None or self._scales is None:
            return values
        before = self._base.data[part.offset : part.offset + part.length].view(values.dtype).astype(np.float64)
        change = values.astype(np.float64) - before
        self.squares[index] += np.square(change).sum()
        return values if self._scales[index] == 1 else before + self._scales[index] * change

    def _add(self, values: NDArray[Any], weight: float) -> None:
        for start in range(0, values.size, BLOCK):
            total = self._sums[start : start + BLOCK]
            scratch = self._scratch[: total.size]
            scratch[...] = values[start : start + BLOCK]
            scratch *= weight
            total += scratch


async def _read_ahead(terms: Sequence[Term], wanted: Iterable[tuple[Range, int]]) -> AsyncGenerator[list[_Piece], None]:
    """Yield the pieces in order, a few at a time, with a window of the following ones already on their way."""
    reads: deque[tuple[Range, int, asyncio.Task[Bytes] | Bytes]] = deque()

    async def batch() -> list[_Piece]:
        pieces: list[_Piece] = []
        while reads and len(pieces) < BATCH:
            part, index, read = reads.popleft()
            pieces.append((part, index, await read if isinstance(read, asyncio.Task) else read))
        return pieces

    try:
        for part, index in wanted:
            if isinstance(source := terms[index].source, Packed):
                reads.append((part, index, source.data[part.offset : part.offset + part.length]))
            else:
                reads.append((part, index, asyncio.create_task(source.read(part.offset, part.length))))
            if len(reads) == WINDOW + BATCH:
                yield await batch()
        while reads:
            yield await batch()
    finally:
        tasks = [read for _, _, read in reads if isinstance(read, asyncio.Task)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
