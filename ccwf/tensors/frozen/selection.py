"""Some of a model's tensors, as a model of their own."""

from bisect import bisect_right
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from ..buffers import Bytes, allocate_shared
from ..layout import Layout, layout_of
from ..packed import CHUNK, Packed, Source


def without(layout: Layout, names: Container[str]) -> Layout:
    """The layout of the tensors that are not in `names`. A tie to one that is in `names` is dropped."""
    return layout_of(
        tuple(
            tensor._replace(tied_to="", loose_tie=False) if tensor.tied_to and tensor.tied_to in names else tensor
            for tensor in layout.tensors
            if tensor.name not in names
        )
    )


def copy_tensors(model: Packed, layout: Layout) -> Bytes:
    """The bytes of those tensors of `model` that `layout` has, at the places that it gives them."""
    data = allocate_shared(layout.nbytes)
    for name, view in layout.views(data).items():
        view[...] = model.view(name)
    return data


class _Segment(NamedTuple):
    """Bytes that lie together both in a selection, from `offset`, and in one of its sources, from `source_offset`."""

    offset: int
    source: Source
    source_offset: int
    length: int


class SelectedTensors:
    """A `Source` whose tensors lie in other sources. It reads from those only the bytes that it is asked for."""

    def __init__(self, layout: Layout, sources: Sequence[Source]) -> None:
        self.layout = layout
        self._segments: list[_Segment] = []
        for tensor in sorted((t for t in layout.tensors if t.nbytes), key=lambda t: layout.offsets[t.name]):
            source = next(source for source in sources if tensor.name in source.layout.offsets)
            source_offset = source.layout.offsets[tensor.name]
            last = self._segments[-1] if self._segments else None
            if last is not None and last.source is source and last.source_offset + last.length == source_offset:
                self._segments[-1] = last._replace(length=last.length + tensor.nbytes)
            else:
                self._segments.append(_Segment(layout.offsets[tensor.name], source, source_offset, tensor.nbytes))

    async def read(self, offset: int, length: int) -> Bytes:
        data = np.empty(length, np.uint8)
        index = bisect_right(self._segments, offset, key=lambda segment: segment.offset) - 1
        done = 0
        while done < length:
            segment = self._segments[index]
            skipped = offset + done - segment.offset
            count = min(segment.length - skipped, length - done)
            data[done : done + count] = await segment.source.read(segment.source_offset + skipped, count)
            done += count
            index += 1
        return data

    async def load(self) -> Packed:
        data = allocate_shared(self.layout.nbytes)
        for part in self.layout.ranges(CHUNK):
            data[part.offset : part.offset + part.length] = await self.read(part.offset, part.length)
        return Packed(self.layout, data)
