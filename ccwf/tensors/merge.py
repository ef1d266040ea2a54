"""What a round's updates have to agree on before their numbers are averaged: one layout that all of them fit into."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import SiteError
from .buffers import Bytes, allocate
from .entries import is_known_buffer, mark_buffers
from .extra_state import mean_extra_state
from .layout import ITEM_SIZES, Layout, Tensor, is_float, layout_of, numpy_dtype, wider
from .packed import Packed, Source


class Term(NamedTuple):
    """One site's update in an average, and how much it counts."""

    site: str
    source: Source
    weight: float


class RefusedUpdate(SiteError):
    """An update that cannot be averaged with the others, as when it holds NaN or has another shape."""

    def __init__(self, site: str, reason: str) -> None:
        super().__init__(site, f"the update of {site} was refused: {reason}")
        self.reason = reason


def common_layout(terms: Sequence[Term], base: Layout | None) -> Layout:
    """The layout of the terms' average. Its tensors say `unchanged` if they do so in every term."""
    layouts = list(dict.fromkeys(term.source.layout for term in terms))
    model = base or _usual_layout([term.source.layout for term in terms])
    for layout in layouts:
        if difference := model.difference(layout):
            raise RefusedUpdate(next(term.site for term in terms if term.source.layout is layout), difference)
    tensors: Sequence[Tensor] = model.tensors
    if any(layout is not model and layout.tensors != tensors for layout in layouts):
        by_name = {layout: {tensor.name: tensor for tensor in layout.tensors} for layout in layouts}
        tensors = [_merged(t, [own[t.name] for own in by_name.values()], base is not None) for t in tensors]
        for index, tensor in enumerate(tensors):
            if tensor.extra_state:
                own = [by_name[term.source.layout][tensor.name] for term in terms]
                tensors[index] = tensor._replace(extra_state=_mean_extra_state(own, terms))
    if base is not None:  # a checkpoint of format 1 does not say which tensors are buffers
        tensors = mark_buffers(tensors, is_known_buffer)
    return model if tuple(tensors) == model.tensors else layout_of(tuple(tensors))


def _usual_layout(layouts: Sequence[Layout]) -> Layout:
    """Return the layout that most updates have. The odd one out is then refused, even if it comes first."""
    if not any(layouts[0].difference(other) for other in dict.fromkeys(layouts)):
        return layouts[0]
    kinds = {
        layout: frozenset((t.name, t.shape, is_float(t.dtype) or t.dtype) for t in layout.tensors) for layout in layouts
    }
    counts = Counter(kinds[layout] for layout in layouts)
    return max(layouts, key=lambda layout: counts[kinds[layout]])


def _merged(tensor: Tensor, updates: list[Tensor], is_base: bool) -> Tensor:
    """Combine the updates' descriptions of one tensor.

    A tensor becomes a buffer only if all updates say so. Otherwise a single site could exempt it from the strategy.
    """
    if all(update == tensor for update in updates):
        return tensor
    tied = all(update.tied_to == tensor.tied_to for update in updates)
    return tensor._replace(
        dtype=wider(tensor.dtype, *(update.dtype for update in updates)),
        tied_to=tensor.tied_to if tied else "",
        loose_tie=tensor.loose_tie and tied,
        buffer=(is_base and tensor.buffer) or all(update.buffer for update in updates),
        non_finite=any(update.non_finite for update in updates),
        unchanged=all(update.unchanged for update in updates),
    )


def _mean_extra_state(tensors: list[Tensor], terms: Sequence[Term]) -> bytes:
    if mean := mean_extra_state(tensors, [term.weight for term in terms]):
        return mean
    usual = max(tensors, key=Counter(tensors).__getitem__)
    odd = (term for term, own in zip(terms, tensors, strict=True) if not mean_extra_state([usual, own], [1, 1]))
    reason = f"the extra state {usual.name!r} differs from other sites' in more than numbers, so it has no average"
    raise RefusedUpdate(next(odd, terms[-1]).site, f"{reason}. Make it the same, or leave it out of the updates")


def in_layout(source: Source, layout: Layout) -> Source:
    """`source`, to be read at the offsets and in the dtypes of `layout`."""
    return source if layout.same_bytes(source.layout) else _Widened(source, layout)


def widened(model: Packed, layout: Layout) -> Packed:
    """`model` as `layout` describes it. It is copied only if its dtypes differ."""
    if layout.same_bytes(model.layout):
        return Packed(layout, model.data)
    data = allocate(layout.nbytes)
    narrow = model.views()
    for name, view in layout.views(data).items():
        view[...] = narrow[name]
    return Packed(layout, data)


class _Segment(NamedTuple):
    """Numbers that lie together both in a narrow source and in the wide layout."""

    wide_offset: int
    wide_dtype: str
    offset: int
    dtype: str
    length: int
    """In numbers."""


class _Widened:
    """An update that is read in wider dtypes than it has, because other sites sent those. Each range is converted."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self.layout = layout
        self._source = source
        self._segments: list[_Segment] = []
        narrow = {tensor.name: tensor.dtype for tensor in source.layout.tensors}
        for tensor in sorted((t for t in layout.tensors if t.nbytes), key=lambda t: layout.offsets[t.name]):
            name = tensor.name
            length = tensor.nbytes // ITEM_SIZES[tensor.dtype]
            segment = _Segment(layout.offsets[name], tensor.dtype, source.layout.offsets[name], narrow[name], length)
            if self._segments and _continues(self._segments[-1], segment):
                self._segments[-1] = self._segments[-1]._replace(length=self._segments[-1].length + length)
            else:
                self._segments.append(segment)

    async def read(self, offset: int, length: int) -> Bytes:
        data = np.empty(length, np.uint8)
        index = bisect_right(self._segments, offset, key=lambda segment: segment.wide_offset) - 1
        done = 0
        while done < length:
            segment = self._segments[index]
            wide_size = ITEM_SIZES[segment.wide_dtype]
            size = ITEM_SIZES[segment.dtype]
            skipped = (offset + done - segment.wide_offset) // wide_size
            count = min(segment.length - skipped, (length - done) // wide_size)
            piece = await self._source.read(segment.offset + skipped * size, count * size)
            target = data[done : done + count * wide_size].view(numpy_dtype(segment.wide_dtype))
            target[...] = piece.view(numpy_dtype(segment.dtype))
            done += count * wide_size
            index += 1
        return data

    async def load(self) -> Packed:
        return widened(await self._source.load(), self.layout)


def _continues(first: _Segment, second: _Segment) -> bool:
    same_dtypes = (first.wide_dtype, first.dtype) == (second.wide_dtype, second.dtype)
    return same_dtypes and first.offset + first.length * ITEM_SIZES[first.dtype] == second.offset
