"""Which numbers of a range belong to certain tensors, such as the buffers."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .layout import ITEM_SIZES, Layout, Range, Tensor

Mask: TypeAlias = NDArray[np.bool_]


class Spans:
    """The bytes of those tensors of a layout that are `chosen`."""

    def __init__(self, layout: Layout, chosen: Callable[[Tensor], object]) -> None:
        self._spans: list[tuple[int, int]] = []
        for start, size in sorted((layout.offsets[t.name], t.nbytes) for t in layout.tensors if chosen(t) and t.nbytes):
            joins = self._spans and self._spans[-1][1] == start
            self._spans.append((self._spans.pop()[0] if joins else start, start + size))

    def mask(self, part: Range) -> Mask | None:
        """A flag for each number of `part`, or None if none of them is chosen."""
        mask = None
        size = ITEM_SIZES[part.dtype]
        for index in range(bisect_right(self._spans, part.offset, key=lambda span: span[1]), len(self._spans)):
            start, end = self._spans[index]
            if start >= part.offset + part.length:
                break
            if mask is None:
                mask = np.zeros(part.length // size, np.bool_)
            mask[max(start - part.offset, 0) // size : (end - part.offset) // size] = True
        return mask
