"""The vector of integers that a round sums: which blocks are in it, with what code and at what place."""

import hashlib
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...codec import encode
from ..arrays import Array
from ..buffers import Bytes
from ..layout import ITEM_SIZES, Layout, Tensor, is_float
from ..packed import Packed
from .blocks import TensorBlock
from .codes import BlockChange, Code, PartlyFiniteCode, RandomRounder, RoundedCode, WholeCode, step_for
from .figures import MeasuredUpdate
from .totals import RoundTotals

MIN_NARROW = 1024  # numbers. A smaller tensor has at least 32 bits, which cost it little
MAX_ROUNDING = 0.5  # of `clip_norm`: how long the mean's errors of rounding may be, before a round takes more bits


class CodedBlock(NamedTuple):
    """A block that travels, and its bytes in the vector."""

    block: TensorBlock
    number: int
    """Its position among all of the model's blocks."""
    code: Code
    offset: int
    length: int

    def integers_in(self, data: Bytes) -> Array:
        """`data` has this block's bytes."""
        return data.view(f"<i{self.code.bits // 8}")


class Rounding(NamedTuple):
    """Bounds on the mean's errors of rounding, in the tensors that count for `clip_norm`.

    The errors are independent, and each lies within one step. So each bound fails with a probability below e^-50.
    """

    length: float
    along_mean: float
    """The length of their part that points in the direction of the true mean."""

    def is_coarse_for(self, clip_norm: float) -> bool:
        return self.length > MAX_ROUNDING * clip_norm


class IntegerVector:
    """The plan of a round's large sum, which every site works out alike from the totals.

    A block that no site has changed is not in it, nor is the second name of a tied tensor.
    """

    def __init__(self, totals: RoundTotals, bits: int | None, clip_norm: float | None = None) -> None:
        """Without `bits`, float64 takes 64 and all other floats 32, which is about as exact as they are.

        The check of `clip_norm` must allow for rounding, and any site can make that coarse by claiming large changes.
        So the round takes more bits where the allowance would be large.
        """
        self.tensors = totals.layout.tensors
        """Those of the new model."""
        codes = _codes(totals, bits)
        while clip_norm and bits and bits < 32 and _rounding(totals, codes).is_coarse_for(clip_norm):
            bits *= 2
            codes = _codes(totals, bits)
        self.rounding = _rounding(totals, codes)
        self.blocks: list[CodedBlock] = []
        counts: Counter[int] = Counter()
        offset = 0
        for number, code in sorted(codes.items(), key=lambda item: -item[1].bits):  # so that all are aligned
            block = totals.blocks[number]
            count = code.integers(block.size)
            self.blocks.append(CodedBlock(block, number, code, offset, count * code.bits // 8))
            offset += self.blocks[-1].length
            counts[code.bits] += count
        self.layout = Layout(Tensor(f"{width} bits", f"uint{width}", (count,)) for width, count in counts.items())
        """The vector as a model with a tensor for each width, so that it can be dealt out like one."""

    def digest(self) -> bytes:
        """A hash of all that gives the integers their meaning."""
        return hashlib.sha256(encode((self.tensors, self.blocks))).digest()

    def blocks_within(self, offset: int, length: int) -> Sequence[CodedBlock]:
        """The blocks that have any of these bytes."""
        first = bisect_right(self.blocks, offset, key=lambda coded: coded.offset + coded.length)
        return self.blocks[first : bisect_left(self.blocks, offset + length, key=lambda coded: coded.offset)]


class SiteIntegers:
    """One site's vector. It computes each range when that is read, so it takes no memory beside the two models."""

    def __init__(self, vector: IntegerVector, measured: MeasuredUpdate, update: Packed, base: Packed) -> None:
        self._vector = vector
        self._weight = float(measured.figures["weight"])
        self._clipped_by = measured.clipping.factors(vector.tensors)
        self._update = update
        self._base = base
        self._rounder = RandomRounder(measured.key)

    def end_of_block(self, offset: int) -> int:
        """Where the block that has this byte ends. Reading any part of a block costs as much as reading all of it."""
        [coded] = self._vector.blocks_within(offset, 1)
        return coded.offset + coded.length

    @np.errstate(all="ignore")
    def read(self, offset: int, length: int) -> Bytes:
        """These bytes, in memory that the caller may change. Only one thread may call this at a time."""
        blocks = self._vector.blocks_within(offset, length)
        if not blocks:
            return np.empty(0, np.uint8)
        start = blocks[0].offset
        data = np.empty(blocks[-1].offset + blocks[-1].length - start, np.uint8)
        for coded in blocks:
            block = coded.block
            clipped_by = self._clipped_by.get(block.name, 1)
            change = BlockChange(block.of(self._update), block.of(self._base), self._weight, clipped_by, coded.number)
            out = coded.integers_in(data[coded.offset - start :][: coded.length])
            coded.code.encode(out, change, self._rounder)
        return data[offset - start :][:length]


def _codes(totals: RoundTotals, bits: int | None) -> dict[int, Code]:
    """The code of each block that travels, by its number."""
    return {
        number: _code(tensor, bound, bits, totals)
        for number, (block, bound) in enumerate(zip(totals.blocks, totals.bounds, strict=True))
        if bound and not (tensor := totals.layout.by_name[block.name]).tied_to
    }


def _rounding(totals: RoundTotals, codes: Mapping[int, Code]) -> Rounding:
    spreads = []
    lengths = []
    for number, code in codes.items():
        block = totals.blocks[number]
        if isinstance(code, RoundedCode) and not totals.layout.by_name[block.name].buffer:
            spreads.append(math.sqrt(totals.sites) / 2 * code.step / totals.weight)
            lengths.append(math.sqrt(block.size) * spreads[-1])
    along_mean = 10 * max(spreads, default=0)
    return Rounding(_length(lengths) + along_mean, along_mean)


def _length(parts: Sequence[float]) -> float:
    """As `math.hypot`, whose last bit may differ between machines. All sites must choose the same bits."""
    return math.sqrt(math.fsum(part * part for part in parts))


def _code(tensor: Tensor, bound: float, bits: int | None, totals: RoundTotals) -> Code:
    if not is_float(tensor.dtype):
        return WholeCode(step_for(bound, 64, totals.sites), totals.weight, 2 if ITEM_SIZES[tensor.dtype] == 8 else 1)
    if tensor.non_finite:
        return PartlyFiniteCode(step_for(bound, 64, totals.sites), totals.weight)
    width = bits or (64 if tensor.dtype == "float64" else 32)
    # A buffer's numbers, such as variances, differ by orders of magnitude, and no gradient undoes their noise.
    if tensor.buffer or tensor.nbytes < MIN_NARROW * ITEM_SIZES[tensor.dtype]:
        width = max(width, 32)
    return RoundedCode(width, step_for(bound, width, totals.sites), totals.weight)
