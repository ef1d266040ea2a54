"""A strategy as a rule of the average, with the state that it keeps from round to round."""

import math

import numpy as np

from ..errors import Error
from ..tensors.average import Floats, finite_floats
from ..tensors.buffers import allocate
from ..tensors.layout import HALF_PRECISION, ITEM_SIZES, Layout, Range, Tensor, is_float, numpy_dtype
from ..tensors.packed import CHUNK, Packed
from ..workflow.strategy import Strategy

_STEP = "step"
_REMAINDER = "remainder"


def make_rule(strategy: Strategy | None, base: Packed, state: Packed | None, clips: bool) -> "StrategyRule | None":
    """Return the rule that applies `strategy`, or None if a clipped mean is all that is needed."""
    if strategy is None and not _has_half_precision(base.layout):
        return None
    return StrategyRule(strategy or Strategy(), base, state, clips)


class StrategyRule:
    """The adapter through which `average` applies a `Strategy` to each range of the model.

    It reads the strategy's old state and writes a new copy, so that the averaging can start over without an update.

    Each slot of the state is one flat tensor, with a number for each float of the model, in the order of their bytes.
    Half precision cannot hold a small step, so for such a model one more slot holds the part of the last step that
    was lost to rounding. It is added to the next step, so small steps add up although the model keeps its dtypes.
    """

    def __init__(self, strategy: Strategy, base: Packed, state: Packed | None, clips: bool) -> None:
        self._strategy = strategy
        self._slots = {slot: f"slot {slot}" for slot in strategy.slots}
        self._old_layout = base.layout
        self._old_state = state
        self.reduce = strategy.reduce
        self.side_by_side = type(strategy).reduce is not Strategy.reduce
        self._takes_small_steps = clips or type(strategy).apply is not Strategy.apply
        if state is not None:
            expected = self._state_layout(base.layout, _REMAINDER in state.layout.offsets)
            if difference := expected.difference(state.layout):
                raise Error(f"the strategy's state does not fit the model: {difference}")
        self._step = int(state.views()[_STEP]) if state else 0

    def begin(self, base: Packed) -> None:
        """Start a pass over the model. `base` may have wider dtypes than the model that the round started from."""
        self._base = base
        self._has_constants = any(tensor.non_finite for tensor in base.layout.tensors)
        self._starts = _starts(base.layout)
        self._old = self._old_state.views() if self._old_state else {}
        self._old.pop(_STEP, None)
        if not base.layout.same_bytes(self._old_layout):
            self._old = {name: _reordered(slot, self._old_layout, base.layout) for name, slot in self._old.items()}
        self._layout = self._state_layout(base.layout, self._takes_small_steps and _has_half_precision(base.layout))
        self._data = allocate(self._layout.nbytes)
        self._new = self._layout.views(self._data)
        self._new[_STEP][...] = self._step + 1

    def apply(self, part: Range, reduced: Floats) -> Floats:
        """Return the new values of one range of the model, and write that range of the new state."""
        start = _position(self._starts, part.offset, part.dtype)
        span = slice(start, start + reduced.size)
        state = {
            slot: self._old[name][span].astype(np.float64) if self._old else np.zeros(reduced.size)
            for slot, name in self._slots.items()
        }
        before = self._base.data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
        current = finite_floats(before) if self._has_constants else before.astype(np.float64)
        applied = self._strategy.apply(current, reduced, state, self._step)
        for slot, name in self._slots.items():
            self._new[name][span] = state[slot]
        if _REMAINDER in self._old:
            applied = applied + self._old[_REMAINDER][span]
        if _REMAINDER in self._new:
            self._new[_REMAINDER][span] = applied - applied.astype(before.dtype).astype(np.float64)
        return applied

    def state(self) -> Packed:
        """The new state, once a pass is complete."""
        return Packed(self._layout, self._data)

    def _state_layout(self, model: Layout, with_remainder: bool) -> Layout:
        floats = [part for part in model.ranges(CHUNK) if is_float(part.dtype)]
        count = sum(part.length // ITEM_SIZES[part.dtype] for part in floats)
        dtype = "float64" if any(part.dtype == "float64" for part in floats) else "float32"
        names = [*self._slots.values(), _REMAINDER] if with_remainder else self._slots.values()
        return Layout([Tensor(_STEP, "int64", ()), *(Tensor(name, dtype, (count,)) for name in names)])


def _has_half_precision(layout: Layout) -> bool:
    return any(part.dtype in HALF_PRECISION for part in layout.ranges(CHUNK))


def _starts(layout: Layout) -> dict[str, tuple[int, int]]:
    """For each float dtype, its first byte in the model and its first number in a slot."""
    starts: dict[str, tuple[int, int]] = {}
    count = 0
    for part in layout.ranges(CHUNK):
        if is_float(part.dtype):
            starts.setdefault(part.dtype, (part.offset, count))
            count += part.length // ITEM_SIZES[part.dtype]
    return starts


def _position(starts: dict[str, tuple[int, int]], offset: int, dtype: str) -> int:
    """Where the model's number at `offset` is in a slot."""
    first_byte, first_number = starts[dtype]
    return first_number + (offset - first_byte) // ITEM_SIZES[dtype]


def _reordered(slot: Floats, old: Layout, new: Layout) -> Floats:
    """Rearrange a slot of the state for the `new` layout, in which a tensor with a wider dtype lies elsewhere."""
    old_starts = _starts(old)
    new_starts = _starts(new)
    old_dtypes = {tensor.name: tensor.dtype for tensor in old.tensors}
    moved = np.empty_like(slot)
    for name, dtype, shape, *_ in new.tensors:
        if is_float(dtype) and (count := math.prod(shape)):
            source = _position(old_starts, old.offsets[name], old_dtypes[name])
            target = _position(new_starts, new.offsets[name], dtype)
            moved[target : target + count] = slot[source : source + count]
    return moved
