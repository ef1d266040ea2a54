"""A strategy as a rule of the average, with the state that it keeps from round to round."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import Error
from ..tensors.average import BLOCK, Floats, finite_floats
from ..tensors.buffers import allocate
from ..tensors.frozen.selection import without
from ..tensors.layout import HALF_PRECISION, ITEM_SIZES, Layout, Range, Tensor, is_float, numpy_dtype
from ..tensors.packed import CHUNK, Packed
from ..workflow.strategy import Strategy

_STEP = "step"
_REMAINDER = "remainder"
_SKIPPED = "skipped"


def make_rule(
    strategy: Strategy | None, model: Layout, state: Packed | None, clips: bool, skipped: Collection[str]
) -> "StrategyRule | None":
    """Return the rule that applies `strategy`, or None if a clipped mean is all that is needed.

    The average passes over the `skipped` tensors of the model, which must all be among `names_without_state`.
    """
    if strategy is None and not _has_half_precision(model):
        return None
    return StrategyRule(strategy or Strategy(), model, state, clips, skipped)


def names_without_state(state: Packed | None, model: Layout) -> set[str]:
    """The tensors for which a strategy's state has no numbers."""
    if state is None or state.layout.offsets.keys() <= {_STEP}:
        return set(model.offsets)
    if _SKIPPED not in state.layout.offsets:
        return set()
    flags = state.view(_SKIPPED)
    if flags.shape != (len(model.tensors),):
        raise Error("the strategy's state does not fit the model: it is for another number of tensors")
    return {name for name, skipped in zip(sorted(model.offsets), flags, strict=True) if skipped}


class StrategyRule:
    """The adapter through which `average` applies a `Strategy` to each range of the model.

    It reads the strategy's old state and writes a new copy, so that the averaging can start over without an update.

    Each slot of the state is one flat tensor, with a number for each float of the model, in the order of their bytes.
    Half precision cannot hold a small step, so for such a model one more slot holds the part of the last step that
    was lost to rounding. It is added to the next step, so small steps add up although the model keeps its dtypes.

    The slots have no numbers for tensors that every round has skipped, and a flag for each tensor then says which
    those are. If one is trained after all, its numbers are first brought to where those rounds would have left them.
    """

    def __init__(
        self, strategy: Strategy, model: Layout, state: Packed | None, clips: bool, skipped: Collection[str]
    ) -> None:
        self._strategy = strategy
        self._slots = {slot: f"slot {slot}" for slot in strategy.slots}
        self._model = model
        self._old_layout = without(model, names_without_state(state, model))
        self._skipped_flags = [name in skipped for name in sorted(model.offsets)] if skipped else []
        self._skipped_dtypes = {tensor.dtype for tensor in model.tensors if tensor.name in skipped and tensor.nbytes}
        self._old_state = state
        self.reduce = strategy.reduce
        self.side_by_side = type(strategy).reduce is not Strategy.reduce
        self._takes_small_steps = clips or type(strategy).apply is not Strategy.apply
        self.takes_steps = False
        if state is not None:
            held = state.layout.offsets
            expected = self._state_layout(self._old_layout, _REMAINDER in held, len(model.tensors) * (_SKIPPED in held))
            if difference := expected.difference(state.layout):
                raise Error(f"the strategy's state does not fit the model: {difference}")
        self._step = int(state.views()[_STEP]) if state else 0

    def begin(self, base: Packed) -> None:
        """Start a pass over the model. `base` lacks the skipped tensors, and may have wider dtypes than the model."""
        self._base = base
        self._has_constants = any(tensor.non_finite for tensor in base.layout.tensors)
        self._starts = _starts(base.layout)
        self._old = self._old_state.views() if self._old_state else {}
        self._old.pop(_STEP, None)
        self._old.pop(_SKIPPED, None)
        if self._old and not base.layout.same_bytes(self._old_layout):
            self._old = {name: _reordered(slot, self._old_layout, base.layout) for name, slot in self._old.items()}
            for tensor in base.layout.tensors:
                if is_float(tensor.dtype) and tensor.nbytes and tensor.name not in self._old_layout.offsets:
                    self._catch_up(tensor)
        has_half_precision = _has_half_precision(base.layout) or not self._skipped_dtypes.isdisjoint(HALF_PRECISION)
        with_remainder = self._takes_small_steps and has_half_precision
        self.takes_steps = type(self._strategy).apply is not Strategy.apply or bool(self._slots) or with_remainder
        flags = self._skipped_flags if self._slots or with_remainder else []
        self._layout = self._state_layout(base.layout, with_remainder, len(flags))
        self._data = allocate(self._layout.nbytes)
        self._new = self._layout.views(self._data)
        self._new[_STEP][...] = self._step + 1
        if flags:
            self._new[_SKIPPED][...] = flags

    def apply(self, part: Range, reduced: Floats) -> Floats:
        """Return the new values of one range of the model, and write that range of the new state."""
        start = _position(self._starts, part.offset, part.dtype)
        before = self._base.data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
        return self._take_step(self._step, before, reduced, start, self._new)

    def _catch_up(self, tensor: Tensor) -> None:
        """Repeat on the old state of a tensor each step that skipped it, and in which it did not change."""
        start = _position(self._starts, self._base.layout.offsets[tensor.name], tensor.dtype)
        values = self._base.view(tensor.name).reshape(-1)
        dtype_then = numpy_dtype(self._model.by_name[tensor.name].dtype)  # this round may have widened it
        for at in range(0, values.size, BLOCK):
            before = values[at : at + BLOCK].astype(dtype_then)
            for step in range(self._step):
                self._take_step(step, before, finite_floats(before), start + at, self._old)

    def _take_step(
        self, step: int, before: NDArray[Any], reduced: Floats, start: int, new: Mapping[str, NDArray[Any]]
    ) -> Floats:
        """Apply the strategy to the numbers from `start` on. Their old state is read, and the next one put in `new`."""
        span = slice(start, start + reduced.size)
        state = {
            slot: self._old[name][span].astype(np.float64) if self._old else np.zeros(reduced.size)
            for slot, name in self._slots.items()
        }
        current = finite_floats(before) if self._has_constants else before.astype(np.float64)
        applied = self._strategy.apply(current, reduced, state, step)
        for slot, name in self._slots.items():
            new[name][span] = state[slot]
        if _REMAINDER in self._old:
            applied = applied + self._old[_REMAINDER][span]
        if _REMAINDER in new:
            new[_REMAINDER][span] = applied - applied.astype(before.dtype).astype(np.float64)
        return applied

    def state(self) -> Packed:
        """The new state, once a pass is complete."""
        return Packed(self._layout, self._data)

    def _state_layout(self, model: Layout, with_remainder: bool, flags: int) -> Layout:
        floats = [part for part in model.ranges(CHUNK) if is_float(part.dtype)]
        count = sum(part.length // ITEM_SIZES[part.dtype] for part in floats)
        dtype = "float64" if "float64" in {*self._skipped_dtypes, *(part.dtype for part in floats)} else "float32"
        names = [*self._slots.values(), _REMAINDER] if with_remainder else self._slots.values()
        tensors = [Tensor(_STEP, "int64", ()), *(Tensor(name, dtype, (count,)) for name in names)]
        return Layout([*tensors, Tensor(_SKIPPED, "bool", (flags,))] if flags else tensors)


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
    """Rearrange a slot of the state for the `new` layout, in which a tensor with a wider dtype lies elsewhere.

    A tensor that `old` lacks gets zeros.
    """
    old_starts = _starts(old)
    new_starts = _starts(new)
    old_dtypes = {tensor.name: tensor.dtype for tensor in old.tensors}
    moved = np.zeros(sum(math.prod(tensor.shape) for tensor in new.tensors if is_float(tensor.dtype)), slot.dtype)
    for name, dtype, shape, *_ in new.tensors:
        if is_float(dtype) and name in old_dtypes and (count := math.prod(shape)):
            source = _position(old_starts, old.offsets[name], old_dtypes[name])
            target = _position(new_starts, new.offsets[name], dtype)
            moved[target : target + count] = slot[source : source + count]
    return moved
