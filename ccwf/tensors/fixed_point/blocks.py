"""Cutting a model's tensors into blocks, each of which gets a scale of its own."""

import functools
import math
from typing import NamedTuple

from ..arrays import Array
from ..layout import Layout
from ..packed import Packed

BLOCK_NUMBERS = 2**16


class TensorBlock(NamedTuple):
    """Consecutive numbers of one tensor. It has no byte offset, since a round may give the tensor a wider dtype."""

    name: str
    start: int
    size: int

    def of(self, model: Packed) -> Array:
        return model.view(self.name).reshape(-1)[self.start : self.start + self.size]


@functools.lru_cache(4)
def blocks_of(layout: Layout) -> tuple[TensorBlock, ...]:
    """All blocks of a model, in the order of its tensors' names."""
    sizes = {tensor.name: math.prod(tensor.shape) for tensor in layout.tensors}
    return tuple(
        TensorBlock(name, start, min(BLOCK_NUMBERS, size - start))
        for name, size in sorted(sizes.items())
        for start in range(0, size, BLOCK_NUMBERS)
    )


def has_negative(numbers: Array) -> bool:
    """Most blocks have one among their first numbers, so those are tried first."""
    return bool((numbers[:64] < 0).any() or (numbers < 0).any())
