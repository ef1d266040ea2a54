"""The weighted average of models, range by range, in memory that does not grow with their number."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .layout import Range, TensorError, is_float, numpy_dtype
from .packed import CHUNK, WINDOW, Bytes, Packed, Source, check_finite


class Term(NamedTuple):
    site: str
    source: Source
    weight: int


class RefusedUpdate(TensorError):
    def __init__(self, site: str, reason: str) -> None:
        super().__init__(f"the update of {site} was refused: {reason}")
        self.site = site
        self.reason = reason


async def average(terms: Sequence[Term]) -> Packed:
    """Sums in float64 in the order of `terms`, so the order in which bytes arrive cannot change the result."""
    layouts = [term.source.layout for term in terms]
    layout = layouts[0]
    if any(layout.difference(other) for other in layouts):  # then the odd one out is refused, even if it is the first
        counts = Counter(frozenset(other.tensors) for other in layouts)
        layout = max(layouts, key=lambda other: counts[frozenset(other.tensors)])
    for term in terms:
        if difference := layout.difference(term.source.layout):
            raise RefusedUpdate(term.site, difference)
    total = sum(term.weight for term in terms)
    data = np.empty(layout.nbytes, np.uint8)
    sums, scratch = np.empty((2, min(layout.nbytes, CHUNK)), np.float64)
    wanted = ((term.source, part) for part in layout.ranges(CHUNK) for term in terms)
    async with aclosing(read_ahead(wanted)) as parts:
        for offset, length, dtype in layout.ranges(CHUNK):
            out = data[offset : offset + length].view(numpy_dtype(dtype))
            mean = _Mean(out, sums[: out.size], scratch[: out.size], dtype)
            for term in terms:
                values = (await anext(parts)).view(out.dtype)
                if is_float(dtype):
                    try:
                        check_finite(values, layout, offset)
                    except TensorError as error:
                        raise RefusedUpdate(term.site, str(error)) from None
                mean.add(values, term.weight)
            mean.finish(total)
            if dtype == "float64":  # the one dtype whose sum can overflow
                check_finite(out, layout, offset)
    return Packed(layout, data)


async def read_ahead(wanted: Iterable[tuple[Source, Range]]) -> AsyncGenerator[Bytes, None]:
    """Yield each range in order, with a window of the following ones already on their way."""
    reads: deque[asyncio.Task[Bytes]] = deque()
    try:
        for source, part in wanted:
            reads.append(asyncio.create_task(source.read(part.offset, part.length)))
            if len(reads) == WINDOW:
                yield await reads.popleft()
        while reads:
            yield await reads.popleft()
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)


class _Mean:
    """The running mean of one range."""

    def __init__(self, out: NDArray[Any], sums: NDArray[np.float64], scratch: NDArray[np.float64], dtype: str) -> None:
        self._out, self._sums, self._scratch = out, sums, scratch
        self._whole = not is_float(dtype)
        self._differs: NDArray[np.bool_] | None = None
        sums.fill(0)

    def add(self, values: NDArray[Any], weight: int) -> None:
        self._scratch[...] = values
        with np.errstate(over="ignore", invalid="ignore"):
            self._scratch *= weight
            self._sums += self._scratch
        if self._whole and self._differs is None:
            self._out[...] = values
            self._differs = np.zeros(values.shape, np.bool_)
        elif self._differs is not None:
            self._differs |= self._out != values

    def finish(self, total: int) -> None:
        self._sums /= total
        if self._differs is None:
            self._out[...] = self._sums
            return
        # Integers on which all sites agree are kept: float64 cannot hold every 64-bit seed or hash.
        np.rint(self._sums, out=self._sums)
        if self._out.itemsize == 8:
            np.minimum(self._sums, np.nextafter(float(np.iinfo(self._out.dtype).max), 0), out=self._sums)
        np.copyto(self._out, self._sums, casting="unsafe", where=self._differs)
