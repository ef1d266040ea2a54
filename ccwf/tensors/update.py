"""From what training returns to an update: a whole model that fits the one which training was given."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from .arrays import Array, are_equal
from .buffers import allocate
from .entries import Entries, mark_buffers, matcher, named_values
from .layout import ITEM_SIZES, Layout, Tensor, TensorError, is_float, layout_of, wider
from .packed import Packed, mark_constants, non_finite_error

MAX_LOSS = 0.25  # the share of a tensor's change that rounding to its dtype may lose, before the tensor is widened
NOISE = 1e-13  # a change below this share of a tensor's values is float64's own rounding
SAMPLE = 256  # numbers by which most tensors are cleared of that suspicion
PIECE = 2**14  # numbers that are compared at a time


def pack_update(
    weights: object,
    base: Packed,
    difference: bool = False,
    buffers: Sequence[str] = (),
    warn: Callable[[str], None] = lambda message: None,
) -> tuple[Packed, tuple[str, ...]]:
    """Copy what training made of `base`. Also names the tensors left out, which stay as they are.

    `buffers` are the job's patterns for them.
    """
    named, declared = named_values(weights, [tensor.name for tensor in base.layout.tensors])
    given = _checked(named, base.layout)
    if buffers:
        declared = {*declared, *filter(matcher(buffers), base.layout.offsets)}
    try:
        update = _Update(given, base, difference).pack(declared, warn)
    except TensorError:
        # A model that a workflow has built from a dict does not say which of its tensors hold an infinity.
        marked = mark_constants(base)
        if marked.layout.tensors == base.layout.tensors:
            raise
        update = _Update(given, marked, difference).pack(declared, warn)
    if len(named) == len(base.layout.tensors):
        return update, ()
    reached = {tensor.tied_to or tensor.name for tensor in base.layout.tensors if tensor.name in named}
    return update, tuple(t.name for t in base.layout.tensors if (t.tied_to or t.name) not in reached)


def _checked(named: dict[str, object], layout: Layout) -> Entries:
    if not named:
        raise TensorError(f"tensor {layout.tensors[0].name!r} is missing, like all others")
    expected = {tensor.name: tensor for tensor in layout.tensors}
    given = Entries()
    for name, value in named.items():
        tensor = expected.get(name)
        if tensor is None:
            what = f"tensor {name!r} is not in the model" if isinstance(name, str) else "a tensor's name is a string"
            raise TensorError(what)
        given.add(name, value, tensor.extra_state is not None)
        if (shape := given.tensors[-1].shape) != tensor.shape:
            remedy = ". If it takes its size on first use, run the first model on an example" if tensor.buffer else ""
            raise TensorError(f"tensor {name!r} has shape {shape}, not {tensor.shape}{remedy}")
    return given


class _Update:
    """The steps of packing one update. `_tensors` describes it, and starts as a copy of the base's description."""

    def __init__(self, given: Entries, base: Packed, difference: bool) -> None:
        self._given = given
        self._base = base
        self._difference = difference
        self._before = base.views()
        self._tensors = {tensor.name: tensor for tensor in base.layout.tensors}
        self._ties: dict[str, list[str]] = {}
        for tensor in base.layout.tensors:
            if tensor.tied_to:
                self._ties.setdefault(tensor.tied_to, [tensor.tied_to]).append(tensor.name)
        self._warnings: list[str] = []

    @np.errstate(all="ignore")  # what overflows is refused by name
    def pack(self, buffers: Collection[str], warn: Callable[[str], None]) -> Packed:
        self._choose_dtypes()
        layout = self._layout(tuple(self._tensors.values()))
        data = allocate(layout.nbytes)
        after = layout.views(data)
        for name, view in after.items():
            self._fill(name, view)
        for names in self._ties.values():
            self._hold_tie(names, after)
        extra_states = {tensor.name: tensor.extra_state for tensor in self._given.tensors if tensor.extra_state}
        tensors = [self._described(t, after[t.name], extra_states.get(t.name)) for t in self._tensors.values()]
        if buffers:
            tensors = mark_buffers(tensors, buffers.__contains__)
        update = Packed(self._layout(tuple(tensors)), data)
        update.check_finite()
        if all(tensor.unchanged for tensor in tensors):
            self._warnings.append("training returned the model unchanged")
        self._look_for_lost_tie(tensors)
        for message in self._warnings:
            warn(message)
        return update

    def _layout(self, tensors: tuple[Tensor, ...]) -> Layout:
        return self._base.layout if tensors == self._base.layout.tensors else layout_of(tensors)

    def _choose_dtypes(self) -> None:
        """Half precision follows an update that is wider. Otherwise a tensor widens only so as not to lose training."""
        for tensor in self._given.tensors:
            name = tensor.name
            given = tensor.dtype
            dtype = self._tensors[name].dtype
            if given == dtype or dtype == "float64" or not is_float(dtype):
                continue
            if ITEM_SIZES[dtype] == 2 and is_float(given):
                self._change(name, dtype=wider(dtype, given))
            elif (given == "float64" or not is_float(given)) and self._rounding_loses_training(name):
                self._change(name, dtype="float64")
                self._warnings.append(f"tensor {name!r} is now float64, since {dtype} would round its training away")
        for names in self._ties.values():
            widest = wider(*(self._tensors[name].dtype for name in names))
            for name in names:
                self._change(name, dtype=widest)

    def _rounding_loses_training(self, name: str) -> bool:
        before = self._before[name]
        given = self._given.arrays[name]
        step = max(before.size // SAMPLE, 1)
        change, loss, _ = self._measure([(before.flat[::step], given.flat[::step])])
        if loss < MAX_LOSS * change / 2:
            return False
        pieces = ((before.flat[at : at + PIECE], given.flat[at : at + PIECE]) for at in range(0, before.size, PIECE))
        change, loss, size = self._measure(pieces)
        return loss > MAX_LOSS * change and change > NOISE * size

    def _measure(self, pieces: Iterable[tuple[Array, Array]]) -> tuple[float, float, float]:
        """Sums over the numbers that change: of their changes, of what rounding would lose, and of their sizes."""
        change = loss = size = 0.0
        for before, given in pieces:
            old = before.astype(np.float64)
            new = old + given if self._difference else given.astype(np.float64)
            rounded = new.astype(before.dtype).astype(np.float64)
            counted = np.isfinite(old) & np.isfinite(rounded) & (new != old)
            change += float(np.abs(new - old).sum(where=counted))
            loss += float(np.abs(new - rounded).sum(where=counted))
            size += float(np.abs(old).sum(where=counted))
        return change, loss, size

    def _fill(self, name: str, view: Array) -> None:
        before = self._before[name]
        given = self._given.arrays.get(name)
        if given is None:
            view[...] = before
        elif not is_float(self._tensors[name].dtype):
            _store_whole_numbers(name, given, before if self._difference else None, view)
        elif self._difference:
            view[...] = before.astype(np.float64) + given.astype(np.float64)
            np.copyto(view, before, casting="unsafe", where=given == 0)  # a sum would turn -0.0 into 0.0
        else:
            view[...] = given
        if given is not None and self._tensors[name].non_finite:
            self._keep_constants(name, view, given)

    def _keep_constants(self, name: str, view: Array, given: Array) -> None:
        """An infinity or NaN is accepted only where the model had it. Its difference from itself is NaN."""
        before = self._before[name]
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
        given = [name for name in names if name in self._given.arrays]
        changed = [name for name in given if not self._is_unchanged(name, after[name])]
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

    def _look_for_lost_tie(self, tensors: list[Tensor]) -> None:
        """A file or a copy may have lost a tie. It looks just like a frozen copy of a layer, so this can only warn."""
        left_out = [t for t in tensors if t.name not in self._given.arrays and t.unchanged and len(t.shape) > 1]
        starts = {(t.shape, self._before[t.name].flat[:SAMPLE].tobytes()): t.name for t in left_out}
        for tensor in tensors if starts else ():
            if tensor.unchanged or len(tensor.shape) < 2:
                continue
            start = self._before[tensor.name].flat[:SAMPLE]
            twin = starts.get((tensor.shape, start.tobytes()))
            if twin and (start != start[0]).any() and are_equal(self._before[twin], self._before[tensor.name]):
                self._warnings.append(
                    f"tensor {twin!r} is left out of the update, and was equal to {tensor.name!r}, which is trained."
                    " If the two are tied, give the module itself as the first model, or send both"
                )
                return

    def _described(self, tensor: Tensor, values: Array, extra_state: bytes | None) -> Tensor:
        if extra_state not in (None, tensor.extra_state):
            return tensor._replace(extra_state=extra_state, unchanged=False)
        unchanged = self._is_unchanged(tensor.name, values)
        return tensor if unchanged == tensor.unchanged else tensor._replace(unchanged=unchanged)

    def _is_unchanged(self, name: str, values: Array) -> bool:
        return _same_bytes(values, self._before[name])

    def _change(self, name: str, **fields: str | bool) -> None:
        self._tensors[name] = self._tensors[name]._replace(**fields)  # type: ignore[arg-type]


def _same_bytes(new: Array, old: Array) -> bool:
    """`old` is widened if `new` is wider."""
    if new.size and abs(new.item(0) - old.item(0)) > 0:  # as it is for most tensors that were trained
        return False
    new = new.reshape(-1)
    old = old.reshape(-1)
    pieces = (slice(at, at + PIECE) for at in range(0, new.size, PIECE))
    return all(new[piece].tobytes() == old[piece].astype(new.dtype, copy=False).tobytes() for piece in pieces)


def _store_whole_numbers(name: str, given: Array, before: Array | None, view: Array) -> None:
    """Put `given`, plus `before` if there is one, into an integer or boolean tensor, exactly or not at all."""
    if before is None and given.dtype == view.dtype:
        view[...] = given
        return
    if is_float(given.dtype.name):
        given = given.astype(np.float64)
        if not np.isfinite(given).all():
            raise TensorError(f"tensor {name!r} holds NaN or infinity")
        if (given != np.rint(given)).any():
            remedy = "If it is trained, give it a floating-point dtype in the first model; if not, round it"
            raise TensorError(f"tensor {name!r} holds a fraction, but is {view.dtype.name} in the model. {remedy}")
    # Integer arithmetic wraps around, and so gives the exact result wherever an estimate in float64 says that it fits.
    estimate = given.astype(np.float64) + (0 if before is None else before.astype(np.float64))
    whole = np.where(given < 0, given.astype(np.int64).astype(np.uint64), given.astype(np.uint64))
    if before is not None:
        whole += before.astype(np.uint64)
    view[...] = whole.astype(view.dtype)
    tolerance = 2**32 if view.itemsize == 8 else 0  # float64 is not exact for such numbers, and a wrap is 2**64
    if (np.abs(view.astype(np.float64) - estimate) > tolerance).any():
        raise TensorError(f"tensor {name!r} holds a value that does not fit {view.dtype.name}")
