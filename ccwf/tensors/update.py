"""From what training returns to an update: a whole model that fits the one which training was given."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import numpy as np

from .arrays import PIECE, Array, are_equal, as_array, dtype_name
from .buffers import Bytes, allocate
from .casting import rounding_loses_training, store_whole_numbers
from .entries import mark_buffers, matcher, named_values
from .extra_state import describe_extra_state
from .frozen.split_model import names_to_freeze, packed_without
from .layout import HALF_PRECISION, Layout, Tensor, TensorError, is_float, layout_of, numpy_dtype, wider
from .packed import Packed, Weights, mark_constants, non_finite_error

Store: TypeAlias = Callable[[Layout, Weights], Packed]
"""Copies contiguous arrays, which have the dtypes of a layout, into a model."""
SAMPLE = 256  # the first numbers of a tensor, by which its exact copies are looked up
_KEPT = ".original_module."  # in the name of the frozen copy that PEFT keeps of each of its `modules_to_save`


def pack_update(
    weights: object,
    base: Packed,
    difference: bool = False,
    buffers: Sequence[str] = (),
    warn: Callable[[str], None] = lambda message: None,
    first_round: bool = False,
    partial: bool = False,
    store: Store | None = None,
) -> tuple[Packed, tuple[str, ...]]:
    """Copy what training made of `base`. Also names the tensors left out, which stay as they are.

    `buffers` are the job's patterns for them. In the `first_round`, a dtype that is too narrow to train in is widened.
    A `partial` update lacks the tensors that are to be its frozen part, and `KnownParts.complete` makes it whole.
    If most tensors need no conversion, `store` gets them as they are, which saves a copy in memory.
    """
    named, declared = named_values(weights, list(base.layout.by_name))
    if buffers:
        declared = {*declared, *filter(matcher(buffers), base.layout.by_name)}
    left_out = _left_out(named, base.layout)
    frozen = names_to_freeze(base.layout, left_out if partial else ())
    start = packed_without(base, frozen) if frozen else base
    try:
        update = _Update(named, start, difference, first_round).pack(declared, warn, store)
    except TensorError:
        # A model that a workflow has built from a dict does not say which of its tensors hold an infinity.
        marked = mark_constants(start)
        if marked is start:
            raise
        update = _Update(named, marked, difference, first_round).pack(declared, warn, store)
    if len(named) < len(base.layout.tensors):
        _warn_of_lost_tie(base, update.layout, named, warn)
    return update, left_out


def _left_out(named: Collection[str], layout: Layout) -> tuple[str, ...]:
    """The tensors that are not named, and are not tied to one that is."""
    if len(named) == len(layout.tensors):
        return ()
    reached = {tensor.tied_to or tensor.name for tensor in layout.tensors if tensor.name in named}
    return tuple(t.name for t in layout.tensors if (t.tied_to or t.name) not in reached)


def _warn_of_lost_tie(base: Packed, update: Layout, named: Collection[str], warn: Callable[[str], None]) -> None:
    """Warn if the update leaves out a tensor that was equal to a trained one.

    The two may have been tied before the model was saved or copied. But a frozen copy of a layer looks the same,
    so this is no error.
    """
    trained = {tensor.name: tensor for tensor in update.tensors if not tensor.unchanged and len(tensor.shape) > 1}
    shapes = {tensor.shape for tensor in trained.values()}
    left_out = [t for t in base.layout.tensors if t.shape in shapes and t.name not in named and t.name not in trained]
    starts = {(t.shape, base.view(t.name).flat[:SAMPLE].tobytes()): t.name for t in left_out if _KEPT not in t.name}
    for tensor in trained.values() if starts else ():
        start = base.view(tensor.name).flat[:SAMPLE]
        twin_name = starts.get((tensor.shape, start.tobytes()))
        if twin_name and (start != start[0]).any() and are_equal(base.view(twin_name), base.view(tensor.name)):
            warn(
                f"tensor {twin_name!r} is left out of the update, and was equal to {tensor.name!r}, which is trained."
                " If the two are tied, give the module itself as the first model, or send both"
            )
            return


class _Update:
    """The steps of packing one update. `_tensors` describes it, and starts as a copy of the base's description."""

    def __init__(self, named: dict[str, object], base: Packed, difference: bool, first_round: bool) -> None:
        self._named = named
        self._base = base
        self._difference = difference
        self._first_round = first_round
        self._tensors = dict(base.layout.by_name)
        self._given: dict[str, Array] = {}
        self._warnings: list[str] = []

    @np.errstate(all="ignore")  # what overflows is refused by name
    def pack(self, buffers: Collection[str], warn: Callable[[str], None], store: Store | None) -> Packed:
        if not self._named:
            raise TensorError(f"tensor {self._base.layout.tensors[0].name!r} is missing, like all others")
        for name, value in self._named.items():
            self._take(name, value)
        for names in self._base.layout.ties:
            widest = wider(*(self._tensors[name].dtype for name in names))
            for name in names:
                self._change(name, dtype=widest)
        layout = self._layout(tuple(self._tensors.values()))
        ready = self._ready_tensors(layout) if store else {}
        if ready:
            data = None
            after = ready | {
                t.name: np.empty(t.shape, numpy_dtype(t.dtype)) for t in layout.tensors if t.name not in ready
            }
        else:
            data = allocate(layout.nbytes)
            after = layout.views(data)
        for tensor in layout.tensors:
            if tensor.name not in ready:
                self._fill(tensor, after[tensor.name])
        for names in self._base.layout.ties:
            self._hold_tie(names, after)
        self._mark_unchanged(layout, data, after)
        tensors = list(self._tensors.values())
        if buffers:
            tensors = mark_buffers(tensors, buffers.__contains__)
        layout = self._layout(tuple(tensors))
        if data is None:
            assert store is not None
            update = store(layout, after)
        else:
            update = Packed(layout, data)
        update.check_finite()
        if all(tensor.unchanged for tensor in tensors):
            self._warnings.append("training returned the model unchanged")
        for message in self._warnings:
            warn(message)
        return update

    def _take(self, name: str, value: object) -> None:
        """Check one entry against the model, and widen the tensor if it needs that."""
        tensor = self._tensors.get(name)
        if tensor is None:
            what = f"tensor {name!r} is not in the model" if isinstance(name, str) else "a tensor's name is a string"
            raise TensorError(what)
        if tensor.extra_state:
            self._change(name, extra_state=describe_extra_state(name, value).extra_state)
            return
        given = self._given[name] = as_array(name, value)
        if given.shape != tensor.shape:
            remedy = ". If it takes its size on first use, run the first model on an example" if tensor.buffer else ""
            raise TensorError(f"tensor {name!r} has shape {given.shape}, not {tensor.shape}{remedy}")
        if tensor.dtype in HALF_PRECISION:
            self._widen_half(tensor, given)
        elif self._first_round and tensor.dtype == "float32" and dtype_name(given.dtype) == "float64":
            self._widen_if_training_is_lost(tensor, given, "float64")

    def _widen_half(self, tensor: Tensor, given: Array) -> None:
        dtype = dtype_name(given.dtype)
        if is_float(dtype) and dtype != tensor.dtype:
            self._change(tensor.name, dtype=wider(tensor.dtype, dtype))
        elif self._first_round and (self._difference or not is_float(dtype)):
            self._widen_if_training_is_lost(tensor, given, "float32")

    def _widen_if_training_is_lost(self, tensor: Tensor, given: Array, dtype: str) -> None:
        """Give the tensor the wider `dtype` if its own would round most of the training away.

        Call it in the first round only. Later, a change that is too small to hold means that training has converged.
        """
        if rounding_loses_training(self._before(tensor.name), given, self._difference):
            self._change(tensor.name, dtype=dtype)
            reason = f"{tensor.dtype} would round its training away"
            self._warnings.append(f"tensor {tensor.name!r} is now {dtype}, since {reason}")

    def _ready_tensors(self, layout: Layout) -> Weights:
        """The tensors that training has given just as the update holds them, if they make up most of it."""
        tied = {name for names in self._base.layout.ties for name in names}
        ready = {}
        for tensor in () if self._difference else layout.tensors:
            given = self._given.get(tensor.name)
            is_plain = not (tensor.non_finite or tensor.name in tied)
            if is_plain and given is not None and given.flags.c_contiguous and given.dtype == numpy_dtype(tensor.dtype):
                ready[tensor.name] = given
        return ready if 2 * sum(given.nbytes for given in ready.values()) > layout.nbytes else {}

    def _fill(self, tensor: Tensor, view: Array) -> None:
        name = tensor.name
        given = self._given.get(name)
        if given is None:
            view[...] = self._before(name)
            return
        if not self._difference and (is_float(tensor.dtype) or given.dtype == view.dtype):
            view[...] = given
        elif is_float(tensor.dtype):
            before = self._before(name)
            np.add(before, given, out=view, dtype=np.float64, casting="unsafe")
            np.copyto(view, before, casting="unsafe", where=given == 0)  # a sum would turn -0.0 into 0.0
        else:
            store_whole_numbers(name, given, self._before(name) if self._difference else None, view)
        if tensor.non_finite:
            self._keep_constants(name, view, given)

    def _keep_constants(self, name: str, view: Array, given: Array) -> None:
        """Accept an infinity or NaN only where the model already had it.

        An update that is a difference has NaN there, since that is what infinity less infinity gives.
        """
        before = self._before(name)
        same = (view == before) | (np.isnan(view) & np.isnan(before))
        if self._difference:
            same |= np.isnan(given) & ~np.isfinite(before)
        np.copyto(view, before, casting="unsafe", where=same)
        new = ~(np.isfinite(view) | same)
        if self._difference and (new & ~np.isfinite(before)).any():
            raise TensorError(f"tensor {name!r} had an infinity, which no difference can replace. Send whole weights")
        if new.any():
            raise non_finite_error(name, view[new].flat[0])

    def _hold_tie(self, names: list[str], after: dict[str, Array]) -> None:
        """Give all of `names` the value that training has given to any of them."""
        given = [name for name in names if name in self._given]
        changed = [name for name in given if not _same_bytes(after[name], self._before(name))]
        if not changed:
            return
        source = changed[0]
        loose = any(self._tensors[name].loose_tie for name in names)
        others = [name for name in (given if loose else changed) if not _same_bytes(after[name], after[source])]
        pair = f"tensors {source!r} and {others[0]!r}" if others else ""
        if others and not loose:
            remedy = "Tie them in the training code too, or give each its own clone() in the first model"
            raise TensorError(f"{pair} are tied in the model, and differ in the update. {remedy}")
        if others:
            self._warnings.append(f"{pair} were one array in the first model, and have been trained apart")
            for name in names:
                self._change(name, tied_to="", loose_tie=False)
            return
        for name in names:
            after[name][...] = after[source]
            if loose and name not in given:
                self._warnings.append(
                    f"tensor {name!r} follows {source!r}, since they were one array in the first model"
                )

    def _mark_unchanged(self, layout: Layout, data: Bytes | None, after: dict[str, Array]) -> None:
        """Mark the tensors that training left as they were. `data` holds all of `after`, if one buffer does.

        Most trained tensors differ within their first bytes, so those are compared first, for all tensors at once.
        """
        differs = [False] * len(layout.tensors)
        if data is not None and layout.nbytes and layout.same_bytes(self._base.layout):
            differs = (data[layout.first_bytes] != self._base.data[layout.first_bytes]).any(axis=1).tolist()
        for old, new, changed in zip(self._base.layout.tensors, layout.tensors, differs, strict=True):
            if new.extra_state:
                unchanged = new.extra_state == old.extra_state
            elif changed and 0 not in new.shape:
                unchanged = False
            else:
                unchanged = _same_bytes(after[new.name], self._before(new.name))
            if unchanged != new.unchanged:
                self._change(new.name, unchanged=unchanged)

    def _before(self, name: str) -> Array:
        return self._base.view(name)

    def _layout(self, tensors: tuple[Tensor, ...]) -> Layout:
        return self._base.layout if tensors == self._base.layout.tensors else layout_of(tensors)

    def _change(self, name: str, **fields: str | bool | bytes | None) -> None:
        self._tensors[name] = self._tensors[name]._replace(**fields)  # type: ignore[arg-type]


def _same_bytes(new: Array, old: Array) -> bool:
    """Whether the two hold the same bytes, once `old` is widened to the dtype of `new`."""
    if new.size <= PIECE:
        return new.tobytes() == old.astype(new.dtype, copy=False).tobytes()
    new = new.reshape(-1)
    old = old.reshape(-1)
    return all(_same_bytes(new[at : at + PIECE], old[at : at + PIECE]) for at in range(0, new.size, PIECE))
