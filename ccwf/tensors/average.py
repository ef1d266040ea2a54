"""Combining updates range by range, in memory that does not grow with their number."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import SiteError
from .buffers import allocate
from .layout import Layout, Range, TensorError, is_float, numpy_dtype
from .packed import CHUNK, WINDOW, Bytes, Packed, Source, check_finite

Floats: TypeAlias = NDArray[np.float64]
BUDGET = 32 * 2**20  # bytes for one range of all updates, where a rule needs them side by side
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
    terms: Sequence[Term], base: Packed | None = None, rule: Rule | None = None, clip_norm: float | None = None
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
        return await _Pass(terms, layout, rule).run()
    first = _Pass(terms, layout, rule, base, np.ones(len(terms)))
    result, norms = await first.run(check=False), np.sqrt(first.squares)
    if (norms > clip_norm).any():
        del result
        return await _Pass(terms, layout, rule, base, clip_norm / np.maximum(norms, clip_norm)).run()
    result.check_finite()
    return result


def _usual_layout(layouts: Sequence[Layout]) -> Layout:
    """So that the odd one out is refused, even if it is the first."""
    if not any(layouts[0].difference(other) for other in layouts):
        return layouts[0]
    counts = Counter(frozenset(layout.tensors) for layout in layouts)
    return max(layouts, key=lambda layout: counts[frozenset(layout.tensors)])


class _Pass:
    def __init__(
        self,
        terms: Sequence[Term],
        layout: Layout,
        rule: Rule | None,
        base: Packed | None = None,
        scales: Floats | None = None,
    ) -> None:
        self._terms, self._layout, self._rule, self._base, self._scales = terms, layout, rule, base, scales
        self._weights = np.array([term.weight for term in terms], np.float64)
        self._stacked = rule is not None and rule.side_by_side
        self._size = min(CHUNK, max(BUDGET // (64 * len(terms)), 1) * 8) if self._stacked else CHUNK
        self._scratch = np.empty(BLOCK)
        self.squares = np.zeros(len(terms))

    async def run(self, check: bool = True) -> Packed:
        data, ranges = allocate(self._layout.nbytes), list(self._layout.ranges(self._size))
        sums = np.empty(min(self._size, self._layout.nbytes))
        async with aclosing(read_ahead((term.source, part) for part in ranges for term in self._terms)) as pieces:
            for part in ranges:
                out = data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
                await self._combine(part, pieces, sums[: out.size], out)
                if check and is_float(part.dtype):
                    check_finite(out, self._layout, part.offset)
        return Packed(self._layout, data)

    async def _combine(self, part: Range, pieces: AsyncGenerator[Bytes, None], sums: Floats, out: NDArray[Any]) -> None:
        floats, rows = is_float(part.dtype), np.empty((len(self._terms) * self._stacked, out.size))
        differs = np.zeros(0 if floats else out.size, np.bool_)
        sums.fill(0)
        for index, term in enumerate(self._terms):
            values = (await anext(pieces)).view(out.dtype)
            if floats:
                values = self._checked(index, part, values)
            elif index == 0:
                out[...] = values
            else:
                differs |= out != values
            if self._stacked:
                rows[index] = values
            else:
                self._add(values, term.weight, sums)
        with np.errstate(all="ignore"):  # what overflows is refused by name afterwards
            if self._rule is not None and self._stacked:
                sums[...] = self._rule.reduce(rows, self._weights)
            else:
                sums /= self._weights.sum()
            if floats:
                out[...] = sums if self._rule is None else self._rule.apply(part, sums)
                return
        # Integers on which all sites agree are kept: float64 cannot hold every 64-bit seed or hash.
        np.rint(sums, out=sums)
        if out.itemsize == 8:
            np.minimum(sums, np.nextafter(float(np.iinfo(out.dtype).max), 0), out=sums)
        np.copyto(out, sums, casting="unsafe", where=differs)

    def _checked(self, index: int, part: Range, values: NDArray[Any]) -> NDArray[Any]:
        try:
            check_finite(values, self._layout, part.offset)
        except TensorError as error:
            raise RefusedUpdate(self._terms[index].site, str(error)) from None
        if self._base is None or self._scales is None:
            return values
        before = self._base.data[part.offset : part.offset + part.length].view(values.dtype).astype(np.float64)
        with np.errstate(all="ignore"):
            change = values.astype(np.float64) - before
            self.squares[index] += np.square(change).sum()
            return values if self._scales[index] == 1 else before + self._scales[index] * change

    def _add(self, values: NDArray[Any], weight: float, sums: Floats) -> None:
        with np.errstate(all="ignore"):
            for start in range(0, values.size, BLOCK):
                total = sums[start : start + BLOCK]
                scratch = self._scratch[: total.size]
                scratch[...] = values[start : start + BLOCK]
                scratch *= weight
                total += scratch


async def read_ahead(wanted: Iterable[tuple[Source, Range]]) -> AsyncGenerator[Bytes, None]:
    """Yield each range in order, with a window of the following ones already on their way."""
    reads: deque[asyncio.Task[Bytes] | Bytes] = deque()
    try:
        for source, (offset, length, _) in wanted:
            if isinstance(source, Packed):
                reads.append(source.data[offset : offset + length])
            else:
                reads.append(asyncio.create_task(source.read(offset, length)))
            if len(reads) == WINDOW:
                yield await read if isinstance(read := reads.popleft(), asyncio.Task) else read
        while reads:
            yield await read if isinstance(read := reads.popleft(), asyncio.Task) else read
    finally:
        tasks = [read for read in reads if isinstance(read, asyncio.Task)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
