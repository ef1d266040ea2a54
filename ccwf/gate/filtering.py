"""Running a chain of filters over a model or an update. Nothing here touches a disk or a socket."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import listing
from ..tensors.arrays import Array, are_equal, dtype_name
from ..tensors.buffers import allocate
from ..tensors.extra_state import extra_state_of
from ..tensors.layout import HALF_PRECISION, Layout, is_float, numpy_dtype
from ..tensors.packed import Packed, Weights
from ..tensors.update import SAMPLE, pack_update
from ..workflow.filters import Filter


class Filtered(NamedTuple):
    """The tensors that have passed a chain."""

    tensors: Weights
    difference: bool
    """Whether they are to be added to the model."""
    changed: bool
    """Whether a filter has changed numbers. They are then floats, whatever the model's dtypes."""


def run_chain(
    chain: Sequence[Filter],
    model: Packed,
    *,
    omitted: Collection[str] = (),
    less: Packed | None = None,
    steps: float = 1,
    warn: Callable[[str], None],
) -> Filtered:
    """Filter the tensors of `model` but those `omitted`. With `less`, filter their difference from that model.

    Whatever the filters do, tied tensors stay equal, and leave only together.
    """
    whole = model.views()
    start = {} if less is None else less.views()
    tensors = {name: values for name, values in whole.items() if name not in omitted}
    ties = _ties(model.layout, tensors)
    difference = less is not None
    changed = False
    for step in chain:
        if step.after_adding and difference:
            tensors = {name: _numbers(start[name]) + values for name, values in tensors.items()} if changed else tensors
            difference = False
        if not step.is_for(difference=difference):  # the caller sees to it that no update leaves unfiltered for that
            continue
        step.check_names(whole)
        kept = {name: values for name, values in tensors.items() if step.keeps(name)}
        tensors = kept
        if step.changes_numbers:
            if not changed:
                tensors = {name: _numbers(values, start[name] if difference else None) for name, values in kept.items()}
            changed = True
            tensors = step.apply(tensors, steps)
    for names in ties:
        passed = [name for name in names if name in tensors]
        if len(passed) == len(names):
            tensors |= dict.fromkeys(names, tensors[names[0]])  # two draws of noise on one tensor would halve it
        elif passed:
            warn(f"a filter also keeps back {listing([*map(repr, passed)], 3)}, as tied to a tensor that it names")
            tensors = {name: values for name, values in tensors.items() if name not in passed}
    return Filtered(tensors, difference and changed, changed)


def as_update(
    filtered: Filtered, trained: Packed, base: Packed, buffers: Sequence[str]
) -> tuple[Packed, tuple[str, ...]]:
    """The update of `base` that holds the filtered tensors and nothing else of `trained`, and the names left out.

    It is described anew, since the description of `trained` tells which tensors training has changed. Like the
    executor's, it lacks its frozen part.
    """
    start = base.views()
    weights: dict[str, object] = {}
    for name, values in filtered.tensors.items():
        tensor = trained.layout.by_name[name]
        if tensor.extra_state:  # no filter can work on these values, so they do not pass one that changes numbers
            weights[name] = extra_state_of(base.layout.by_name[name] if filtered.changed else tensor)
        elif not filtered.changed:
            weights[name] = values
        else:
            weights[name] = _stored(values, start[name], tensor.dtype, add=filtered.difference)
    widened = not base.layout.same_bytes(trained.layout)
    return pack_update(weights, base, buffers=buffers, first_round=widened, partial=True)


def as_model(filtered: Filtered, model: Packed, *, whole: bool) -> Packed:
    """The filtered tensors in the dtypes of `model`. A `whole` one has the others too, as they were."""
    before = model.views()
    layout = Layout(
        tensor
        for tensor in model.layout.tensors
        if whole or (tensor.name in filtered.tensors and not (tensor.extra_state and filtered.changed))
    )
    data = allocate(layout.nbytes)
    for name, view in layout.views(data).items():
        if filtered.changed and name in filtered.tensors:
            view[...] = _stored(filtered.tensors[name], before[name], layout.by_name[name].dtype, add=False)
        else:
            view[...] = before[name]
    return Packed(layout, data)


@np.errstate(invalid="ignore")  # infinity less infinity
def _numbers(values: Array, less: Array | None = None) -> Array:
    """The values, or their difference, as floats of at least 32 bits. A mask's infinities count as 0."""
    dtype = dtype_name(values.dtype)
    numbers = values.astype("float32" if dtype in ("float32", *HALF_PRECISION) else "float64")
    if less is not None:
        numbers -= less.astype(numbers.dtype, copy=False)
    numbers[~np.isfinite(numbers)] = 0
    return numbers


@np.errstate(over="ignore")  # an update that overflows is refused by name
def _stored(numbers: Array, before: Array, dtype: str, *, add: bool) -> Array:
    """Filtered numbers as a tensor of the model's `dtype`. Where `before` holds an infinity, so does the result."""
    from_before = ~np.isfinite(before)
    if add:
        from_before |= numbers == 0
        numbers = numbers.astype(np.float64) + before.astype(np.float64)
    if dtype == "bool":
        numbers = numbers >= 0.5
    elif not is_float(dtype):
        limits = np.iinfo(dtype)
        numbers = np.clip(np.rint(numbers), limits.min, np.nextafter(float(limits.max) + 1, 0))
    stored = np.array(numbers, numpy_dtype(dtype))
    np.copyto(stored, before, casting="unsafe", where=from_before)
    return stored


def _ties(layout: Layout, tensors: Weights) -> list[list[str]]:
    """The groups of names that stand for one tensor, by the model's word or because they hold the same numbers.

    A model that was saved or sent as plain arrays no longer says what is tied. Tensors of one repeated number, as new
    biases are, are equal by chance.
    """
    groups: dict[str, list[str]] = {}
    firsts: dict[tuple[object, ...], list[str]] = {}
    first_of: dict[str, str] = {}
    for tensor in sorted(layout.tensors, key=lambda tensor: bool(tensor.tied_to)):
        if (values := tensors.get(tensor.name)) is None:
            continue
        first = first_of.get(tensor.tied_to, tensor.name)
        if first == tensor.name and is_float(tensor.dtype) and values.size and not tensor.unchanged:
            alike = firsts.setdefault((tensor.dtype, tensor.shape, values.flat[:SAMPLE].tobytes()), [])
            twin = next((name for name in alike if are_equal(tensors[name], values)), None)
            if twin is None:
                alike.append(tensor.name)
            elif (values != values.flat[0]).any():
                first = twin
        first_of[tensor.name] = first
        groups.setdefault(first, []).append(tensor.name)
    return [names for names in groups.values() if len(names) > 1]
