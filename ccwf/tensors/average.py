"""Combining updates range by range, in memory that does not grow with their number."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .buffers import LARGE, Bytes, allocate_shared, page_out
from .layout import ITEM_SIZES, Layout, Range, TensorError, is_float, layout_of, numpy_dtype
from .merge import RefusedUpdate, Term, common_layout, in_layout, widened
from .packed import CHUNK, Packed, Source, all_true, check_finite
from .spans import Mask, Spans

__all__ = ["AveragingPass", "Block", "Floats", "Offload", "RefusedUpdate", "Rule", "Term", "average", "finite_floats"]

Floats: TypeAlias = NDArray[np.float64]
Offload: TypeAlias = Callable[..., Awaitable[Any]]
"""Calls a function off the loop, as `asyncio.to_thread` does."""
BUDGET = 32 * 2**20  # bytes for one range of all updates, where a rule needs them side by side
BATCH = 4 * CHUNK  # bytes of updates that are summed in one go
AHEAD = 2  # batches that are on their way meanwhile
ENOUGH_AHEAD = 3 * CHUNK  # bytes on their way that fill a link, so that a further batch would only take memory
BLOCK = 2**17  # elements that are widened and summed at a time, so that they stay in the processor's cache


class Rule(Protocol):
    """A way to combine updates other than by their weighted mean. The engine makes one from a job's `Strategy`.

    It gets each range once, in any order, unless the whole pass starts over.
    """

    side_by_side: bool
    """Whether `reduce` takes the place of the mean. It then needs one range of all updates at the same time."""
    takes_steps: bool
    """Whether `apply` does more than pass the numbers on. It is known once the pass has begun."""

    def begin(self, base: Packed) -> None:
        """Take the model that the round started from, in the layout that the ranges refer to."""

    def reduce(self, updates: Floats, weights: Floats) -> Floats:
        """Combine one row of numbers for each update into a single row."""

    def apply(self, part: Range, reduced: Floats) -> Floats:
        """Turn the combined numbers of `part` into those of the new model."""


async def average(
    terms: Sequence[Term],
    base: Packed | None = None,
    rule: Rule | None = None,
    clip_norm: float | None = None,
    offload: Offload = asyncio.to_thread,
) -> Packed:
    """Return the weighted mean of the updates, or what `rule` makes of them.

    The sum is taken in float64 in the order of `terms`, so the order in which bytes arrive cannot change the result.

    With `clip_norm`, each update's change from `base` is scaled down to that length. The lengths are measured here
    and not taken on trust, so a round in which any is too long reads the updates twice.
    """
    layout = common_layout(terms, base.layout if base else None)
    terms = [term._replace(source=in_layout(term.source, layout)) for term in terms]
    base = start_from(base, layout, rule)
    if base is None or clip_norm is None:
        return await AveragingPass(len(terms), layout, rule, base).run(terms, offload)
    first = AveragingPass(len(terms), layout, rule, base, np.ones(len(terms)), check=False)
    result = await first.run(terms, offload)
    scales = clipping_scales(first.squares, clip_norm)
    if (scales < 1).any():
        del result, first
        return await AveragingPass(len(terms), layout, rule, base, scales).run(terms, offload)
    result.check_finite()
    return result


def start_from(base: Packed | None, layout: Layout, rule: Rule | None) -> Packed | None:
    """Return the model that the round started from in the `layout` of the average, and give it to the rule."""
    if base is not None:
        base = widened(base, layout)
        if rule is not None:
            rule.begin(base)
    return base


@np.errstate(over="ignore")
def clipping_scales(squares: Sequence[Sequence[float]], clip_norm: float) -> Floats:
    """What each update's change is multiplied by, given its squared length in each block. They are added in order."""
    norms = np.sqrt([np.cumsum([0.0, *blocks])[-1] for blocks in squares])
    scales: Floats = clip_norm / np.maximum(norms, clip_norm)
    return scales


class Block(NamedTuple):
    """A part of a range that fits the processor's cache, with masks for the numbers that get special treatment.

    A mask is None if it would select no number.
    """

    place: Range
    span: slice
    """Where the block lies within its range."""
    running: slice
    """Where the pass keeps the block's running sums, and what else it carries from one update to the next."""
    out: NDArray[Any]
    """Its numbers in the new model."""
    before: NDArray[Any] | None
    """Its numbers in the model that the round started from."""
    plain: Mask | None
    """Numbers that get the weighted mean, with no rule and no clipping: buffers, and what was not finite before."""
    non_finite: Mask | None
    """Numbers that may be infinite or NaN. An update does not count in the mean of a number for which it is so."""
    kept: Mask | None
    """Numbers that keep their exact bytes if all updates have the same ones."""
    repeated: Mask | None
    """Numbers of a tied tensor's second name, which must not count twice in an update's norm."""


class AveragingPass:
    """One reading of all updates, which makes a new model of them.

    It takes the first range of every update, then the second of every update, and so on. So it never holds a whole
    update in memory.
    """

    def __init__(
        self,
        count: int,
        layout: Layout,
        rule: Rule | None,
        base: Packed | None,
        scales: Floats | None = None,
        check: bool = True,
    ) -> None:
        """`count` is the number of updates."""
        self._terms: Sequence[Term] = ()
        self._layout = layout
        self._rule = rule
        self._base = base
        self._scales = scales
        self._check = check
        self._weights = np.empty(count)
        self._stacked = rule is not None and rule.side_by_side
        self._size = min(CHUNK, max(BUDGET // (64 * count), 1) * 8) if self._stacked else CHUNK
        self._data = allocate_shared(layout.nbytes)
        self._buffers = Spans(layout, lambda tensor: tensor.buffer and (rule is not None or scales is not None))
        self._non_finite = Spans(layout, lambda tensor: tensor.non_finite)
        self._unchanged = Spans(layout, lambda tensor: tensor.unchanged)
        self._repeated = Spans(layout, lambda tensor: tensor.tied_to and scales is not None)
        widest = max((part.length // ITEM_SIZES[part.dtype] for part in layout.ranges(self._size)), default=0)
        # If one batch has a range of all updates, each block is finished at once, and the next can take its place.
        self._is_one_batch = count * min(self._size, layout.nbytes) <= BATCH
        running = min(widest, BLOCK) if self._is_one_batch else widest
        self._sums = np.empty(running)
        self._finite_weights = np.empty(running)
        self._differs = np.empty(running, np.bool_)
        self._scratch = np.empty(BLOCK)
        self._rows = np.empty((count * self._stacked, widest))
        self.squares: list[list[float]] = [[] for _ in range(count)]
        """With `scales`: for each update, the squared length of its change in each block."""

    async def run(self, terms: Sequence[Term], offload: Offload) -> Packed:
        async with aclosing(self._reduce_ranges(terms, list(self._layout.ranges(self._size)), offload)) as finished:
            async for _ in finished:
                pass
        return self.result()

    async def _reduce_ranges(
        self, terms: Sequence[Term], parts: Sequence[Range], offload: Offload
    ) -> AsyncGenerator[Range, None]:
        """Yield each range once it is finished. A large model is summed in a thread, while the loop fetches more."""
        self._terms = terms
        self._weights[...] = [term.weight for term in terms]
        async with aclosing(read_ahead([term.source for term in terms], parts)) as batches:
            async for part, first, pieces in batches:
                if self._data.size >= LARGE:
                    await offload(self._take, part, first, pieces)
                else:
                    self._take(part, first, pieces)
                is_finished = first + len(pieces) == len(terms)
                pieces.clear()  # so that the next batch can have their memory
                if is_finished:
                    yield part

    def result(self) -> Packed:
        """The new model, once all of its ranges are written."""
        layout = self._layout
        if any(tensor.unchanged for tensor in layout.tensors):  # that mark belongs to updates, not to models
            layout = layout_of(tuple(tensor._replace(unchanged=False) for tensor in layout.tensors))
        return Packed(layout, self._data, self._check)

    @np.errstate(all="ignore")  # what overflows is refused by name
    def _take(self, part: Range, first: int, pieces: Sequence[Bytes]) -> None:
        """Add the range `part` of some updates to the sums. `pieces` holds it for the terms from index `first` on."""
        dtype = numpy_dtype(part.dtype)
        updates = {index: piece.view(dtype) for index, piece in enumerate(pieces, first)}
        count = part.length // dtype.itemsize
        for start in range(0, count, BLOCK):
            block = self._block(part, slice(start, min(start + BLOCK, count)))
            if first == 0:
                self._sums[block.running] = 0
            for index, values in updates.items():
                self._add(index, values[block.span], block)
            # A sum is NaN or infinite if any of its terms is, so the terms need checking only in that case.
            if is_float(part.dtype) and (self._stacked or not all_true(np.isfinite(self._sums[block.running]))):
                for index, values in updates.items():
                    self._check_term(index, values[block.span], block)
            if first + len(pieces) == len(self._terms):
                self._finish(block)
        for piece in pieces:
            page_out(piece)

    def _block(self, part: Range, span: slice) -> Block:
        dtype = numpy_dtype(part.dtype)
        place = Range(part.offset + span.start * dtype.itemsize, (span.stop - span.start) * dtype.itemsize, part.dtype)
        where = slice(place.offset, place.offset + place.length)
        out = self._data[where].view(dtype)
        before = None if self._base is None else self._base.data[where].view(dtype)
        running = slice(0, out.size) if self._is_one_batch else span
        plain = self._buffers.mask(place)
        if not is_float(part.dtype):  # float64 cannot hold every 64-bit seed or hash, so all are kept
            return Block(place, span, running, out, before, plain, None, np.ones(out.size, np.bool_), None)
        non_finite = self._non_finite.mask(place)
        if non_finite is not None and before is not None:
            non_finite &= ~np.isfinite(before)
            plain = _either(plain, non_finite)
        kept = _either(self._unchanged.mask(place), non_finite)
        return Block(place, span, running, out, before, plain, non_finite, kept, self._repeated.mask(place))

    def _add(self, index: int, values: NDArray[Any], block: Block) -> None:
        running = block.running
        weight = self._terms[index].weight
        if block.kept is not None:
            self._compare(index, values, block)
        if block.non_finite is not None:
            counted = np.isfinite(values) | ~block.non_finite
            self._finite_weights[running] = weight * counted + (self._finite_weights[running] if index else 0)
            values = np.where(counted, values, np.zeros((), values.dtype))
        if is_float(block.place.dtype):
            values = self._clipped(index, values, block)
        if self._stacked:
            self._rows[index, block.span] = values
        if not self._stacked or block.plain is not None:
            scratch = self._scratch[: values.size]
            scratch[...] = values
            scratch *= weight
            self._sums[running] += scratch

    def _compare(self, index: int, values: NDArray[Any], block: Block) -> None:
        """Leave the first term's bytes in the result, and note where a later term's differ."""
        bits = f"u{values.itemsize}"
        if index == 0:
            block.out.view(bits)[...] = values.view(bits)
            self._differs[block.running] = False
        else:
            self._differs[block.running] |= block.out.view(bits) != values.view(bits)

    def _clipped(self, index: int, values: NDArray[Any], block: Block) -> NDArray[Any]:
        if block.before is None or self._scales is None:
            return values
        before = block.before.astype(np.float64)
        change = values.astype(np.float64) - before
        squares = np.square(change)
        if (uncounted := _either(block.plain, block.repeated)) is not None:
            squares[uncounted] = 0
        self.squares[index].append(float(squares.sum()))
        if self._scales[index] == 1:
            return values
        clipped: Floats = before + self._scales[index] * change
        return clipped if block.plain is None else np.where(block.plain, values.astype(np.float64), clipped)

    def _check_term(self, index: int, values: NDArray[Any], block: Block) -> None:
        try:
            check_finite(values, self._layout, block.place.offset, block.non_finite)
        except TensorError as error:
            raise RefusedUpdate(self._terms[index].site, str(error)) from None

    def _finish(self, block: Block) -> None:
        self._write(block, *self._reduced(block))

    def _reduced(self, block: Block) -> tuple[Floats, Mask | None]:
        """Return the updates' combined numbers, and which of `block.out` they replace, if that may not be all."""
        running = block.running
        reduced = means = self._sums[running]
        if not self._stacked or block.plain is not None:
            means /= self._weights.sum() if block.non_finite is None else self._finite_weights[running]
        if self._rule is not None and self._stacked:
            reduced = self._rule.reduce(self._rows[:, block.span], self._weights)
            if block.plain is not None:
                reduced = np.where(block.plain, means, reduced)
        if block.kept is None:
            return reduced, None
        replaced = self._differs[running] | ~block.kept
        if block.non_finite is not None:
            replaced &= self._finite_weights[running] > 0
        return reduced, replaced

    def _write(self, block: Block, result: Floats, replaced: Mask | None) -> None:
        """Make the block's numbers in the new model from what `_reduced` gave. This needs none of the updates."""
        out = block.out
        if not is_float(block.place.dtype):
            result = np.rint(result)
            if out.itemsize == 8:
                np.minimum(result, np.nextafter(float(np.iinfo(out.dtype).max), 0), out=result)
        elif self._rule is not None:
            result = self._by_rule(self._rule, block, result)
        if replaced is None:
            out[...] = result
        else:
            np.copyto(out, result, casting="unsafe", where=replaced)
        if self._check and is_float(block.place.dtype):
            check_finite(out, self._layout, block.place.offset, block.non_finite)

    def _by_rule(self, rule: Rule, block: Block, reduced: Floats) -> Floats:
        """Apply the rule to a block. It sees the `plain` numbers as unchanged, so they leave no trace in its state."""
        if block.plain is None or block.before is None:
            return rule.apply(block.place, np.asarray(reduced, np.float64))
        applied = rule.apply(block.place, np.where(block.plain, finite_floats(block.before), reduced))
        return np.where(block.plain, reduced, applied)


def finite_floats(values: NDArray[Any]) -> Floats:
    """A copy in float64, with 0 for whatever is not finite."""
    return np.nan_to_num(values.astype(np.float64), copy=False, posinf=0, neginf=0)


def _either(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None or second is None:
        return second if first is None else first
    return first | second


async def read_ahead(
    sources: Sequence[Source], parts: Sequence[Range]
) -> AsyncGenerator[tuple[Range, int, list[Bytes]], None]:
    """Yield each range, of a few sources at a time, with the next batches already on their way."""
    batches: deque[tuple[Range, int, list[asyncio.Task[Bytes] | Bytes]]] = deque()
    count = max(BATCH // max((part.length for part in parts), default=1), 1)

    def read(source: Source, part: Range) -> asyncio.Task[Bytes] | Bytes:
        if isinstance(source, Packed):
            return source.chunk(part.offset, part.length)
        return asyncio.create_task(source.read(part.offset, part.length))

    def bytes_behind_oldest() -> int:
        later = list(batches)[1:]
        return sum(part.length for part, _, reads in later for read in reads if isinstance(read, asyncio.Task))

    async def oldest() -> tuple[Range, int, list[Bytes]]:
        part, first, reads = batches[0]
        pieces = [await read if isinstance(read, asyncio.Task) else read for read in reads]
        batches.popleft()
        return part, first, pieces

    try:
        for part in parts:
            for first in range(0, len(sources), count):
                batches.append((part, first, [read(source, part) for source in sources[first : first + count]]))
                if len(batches) > AHEAD or bytes_behind_oldest() >= ENOUGH_AHEAD:
                    yield await oldest()
        while batches:
            yield await oldest()
    finally:
        tasks = [read for _, _, reads in batches for read in reads if isinstance(read, asyncio.Task)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
