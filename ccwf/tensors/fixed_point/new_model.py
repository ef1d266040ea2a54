"""Making a round's new model from the summed integers, as their pieces arrive."""

import math
from collections import Counter

import numpy as np

from ...errors import Error
from ..arrays import Array
from ..average import Floats, Rule, finite_floats
from ..buffers import Bytes, allocate_shared
from ..layout import ITEM_SIZES, Range, is_float
from ..packed import Packed
from .blocks import BLOCK_NUMBERS, TensorBlock, has_negative
from .codes import WholeCode
from .totals import RoundTotals
from .vector import CodedBlock, IntegerVector

_LARGEST = {
    "float16": float(np.finfo(np.float16).max),
    "bfloat16": (2 - 2**-7) * 2**127,
    "float32": float(np.finfo(np.float32).max),
    "float64": float(np.finfo(np.float64).max),
}
_SLACK = 1 + 1e-6  # for float64's rounding in a length


class NewModel:
    """The model that a round in integers is making. Only one thread may use it at a time.

    It works on whole blocks only, so its bytes depend neither on how the vector was cut nor on the pieces' order.
    """

    def __init__(
        self, vector: IntegerVector, totals: RoundTotals, base: Packed, rule: Rule | None, clip_norm: float | None
    ) -> None:
        """`base` is the model that the round started from, in the new layout, less any tensors that are skipped."""
        self._vector = vector
        self._totals = totals
        self._base = base
        self._layout = base.layout
        self._rule = rule
        self._clip_norm = clip_norm
        self._data = allocate_shared(base.layout.nbytes)
        self._tied = {names[0]: names for names in base.layout.ties}
        self._scratch = np.empty(BLOCK_NUMBERS)
        self._begun: dict[int, Bytes] = {}  # the blocks that lie in several pieces, of which only some have come
        self._arrived: Counter[int] = Counter()
        self._squares: list[float] = []

    @np.errstate(all="ignore")  # what overflows is refused by name
    def place_unsent(self) -> None:
        """Write the blocks that no site has changed."""
        sent = {coded.block for coded in self._vector.blocks}
        for block in self._totals.blocks:
            tensor = self._layout.by_name.get(block.name)
            if tensor is not None and not tensor.tied_to and block not in sent:
                self._write(block, None)

    @np.errstate(all="ignore")
    def place(self, offset: int, sums: Bytes) -> None:
        """Take the bytes of the summed vector from `offset` on. Each byte must come once."""
        for coded in self._vector.blocks_within(offset, sums.size):
            part = sums[max(coded.offset - offset, 0) : coded.offset + coded.length - offset]
            if part.size < coded.length:
                if coded.number not in self._begun:
                    self._begun[coded.number] = np.empty(coded.length, np.uint8)
                self._begun[coded.number][max(offset - coded.offset, 0) :][: part.size] = part
                self._arrived[coded.number] += part.size
                if self._arrived[coded.number] < coded.length:
                    continue
                part = self._begun.pop(coded.number)
            self._write(coded.block, self._mean(coded, coded.integers_in(part)))

    def result(self) -> Packed:
        """The new model, once all bytes are placed. Raises an Error if a site has not kept to `clip_norm`."""
        if self._clip_norm is not None:
            self._check_length(self._clip_norm)
        return Packed(self._layout, self._data, finite=self._rule is None)

    def _mean(self, coded: CodedBlock, sums: Array) -> Array:
        tensor = self._layout.by_name[coded.block.name]
        old = coded.block.of(self._base)
        if isinstance(coded.code, WholeCode):
            return coded.code.mean(sums, old)
        mean = self._scratch[: old.size]
        coded.code.mean_change(sums, mean)
        if self._clip_norm is not None and not tensor.buffer:
            self._squares.append(float(np.square(mean[np.isfinite(old)] if tensor.non_finite else mean).sum()))
        mean += finite_floats(old) if tensor.non_finite else old
        # The true mean lies within these limits. Rounding must not make a variance negative, or a number infinite.
        largest = _LARGEST[tensor.dtype]
        may_be_negative = self._totals.turned_negative(tensor.name) or has_negative(old)
        mean.clip(-largest if may_be_negative else 0, largest, out=mean)
        if tensor.non_finite:
            np.copyto(mean, old, where=np.isnan(mean))
        return mean

    def _write(self, block: TensorBlock, mean: Array | None) -> None:
        """Write a block under each of its tensor's names. `mean` is None if no site has changed the block."""
        old = block.of(self._base)
        values = old if mean is None else mean
        dtype = self._layout.by_name[block.name].dtype
        size = ITEM_SIZES[dtype]
        for name in self._tied.get(block.name, [block.name]):
            place = Range(self._layout.offsets[name] + block.start * size, block.size * size, dtype)
            out = self._data[place.offset :][: place.length].view(old.dtype)
            if self._rule is None or not is_float(dtype):
                out[...] = values
            else:
                out[...] = self._by_rule(self._rule, place, block.name, values, old)

    def _by_rule(self, rule: Rule, place: Range, name: str, mean: Array, old: Array) -> Array:
        """Apply the rule as `average` does: what it must not move, it sees as unchanged, to advance its state."""
        tensor = self._layout.by_name[name]
        if tensor.buffer or name not in self._totals.changed:
            rule.apply(place, finite_floats(old))
            return mean
        reduced: Floats = mean.astype(np.float64)  # a copy, since a strategy may write to it
        if not tensor.non_finite:
            return rule.apply(place, reduced)
        was_finite = np.isfinite(old)
        return np.where(was_finite, rule.apply(place, np.where(was_finite, reduced, 0)), mean)

    def _check_length(self, clip_norm: float) -> None:
        """A mean of clipped changes is no longer than `clip_norm`, but for rounding, which must not be coarse."""
        rounding = self._vector.rounding
        allowed = math.hypot(clip_norm * _SLACK + rounding.along_mean, rounding.length)
        if rounding.is_coarse_for(clip_norm) or not math.sqrt(math.fsum(self._squares)) <= allowed:
            raise Error("the mean change of this round is longer than clip_norm, so a site has not clipped its own")
