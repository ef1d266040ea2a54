"""A snapshot of weights in one read-only buffer.

User code may change its input and go on changing what it returned, so it is given a copy, and what it returns is
copied. Between the two, weights are only ever sliced.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from .arrays import are_equal, as_torch, dtype_name
from .buffers import LARGE, Bytes, allocate
from .copy_on_write import copy_on_write
from .entries import model_entries
from .extra_state import extra_state_of
from .layout import Layout, Tensor, TensorError, is_float, numpy_dtype
from .spans import Mask, Spans

Weights: TypeAlias = dict[str, NDArray[Any]]

CHUNK = 4 * 2**20  # bytes that are sealed, sent and reduced at a time
WINDOW = 4  # chunks whose bytes a site may have on their way to it, from all peers together
CHECK = 2**19  # bytes that are checked at a time, so that the results stay in the processor's cache
APART = 2**16  # a smaller tensor is copied on its own, so that code which keeps it does not keep a whole model


@runtime_checkable
class Source(Protocol):
    """A model whose bytes can be read, whether they are in this process or still at the site that offered it."""

    layout: Layout

    async def read(self, offset: int, length: int) -> Bytes: ...

    async def load(self) -> "Packed": ...


class Packed:
    """A model in this process: all its tensors in one read-only buffer, at the places that `layout` gives."""

    def __init__(self, layout: Layout, data: Bytes, finite: bool = False) -> None:
        """`finite` says that the values have been checked already."""
        self.layout = layout
        self.data = data
        self.finite = finite
        data.flags.writeable = False

    async def read(self, offset: int, length: int) -> Bytes:
        return self.chunk(offset, length)

    def chunk(self, offset: int, length: int) -> Bytes:
        """These bytes, at once, for a peer that has asked for them."""
        return self.data[offset : offset + length]

    async def load(self) -> "Packed":
        return self

    def view(self, name: str) -> NDArray[Any]:
        return self.layout.view(self.data, name)

    def views(self) -> Weights:
        return self.layout.views(self.data)

    def copy(self) -> Weights:
        """Return writable arrays for the job's code. Extra state comes back as the value that the module gave."""
        if self.layout.nbytes < LARGE:
            copies = {name: view.copy() for name, view in self.views().items()}
        else:
            copies = self._copy_into_one_buffer()
        return copies | {tensor.name: extra_state_of(tensor) for tensor in self.layout.tensors if tensor.extra_state}

    def _copy_into_one_buffer(self) -> Weights:
        """Copies that share a buffer, but for the small ones. A copy-on-write buffer has their values already."""
        mapped = copy_on_write(self.data)
        copies = self.layout.views(allocate(self.layout.nbytes) if mapped is None else mapped)
        for name, view in self.views().items():
            if view.nbytes < APART:
                copies[name] = view.copy()
            elif mapped is None:
                copies[name][...] = view
        return copies

    def described_as(self, tensors: Iterable[Tensor]) -> "Packed":
        """The same bytes, under another description of the same names, dtypes and shapes."""
        tensors = tuple(tensors)
        return self if tensors == self.layout.tensors else Packed(Layout(tensors), self.data)

    def check_finite(self) -> None:
        """Refuse NaN and infinity, except in the tensors that are known to hold some."""
        if self.finite:
            return
        allowed = Spans(self.layout, lambda tensor: tensor.non_finite)
        for part in self.layout.ranges(CHECK):
            if is_float(part.dtype):
                values = self.data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
                check_finite(values, self.layout, part.offset, allowed.mask(part))
        self.finite = True


class ComputedBytes(Packed):
    """A model of plain bytes that are computed each time they are read, so that they take no memory while on offer."""

    def __init__(self, size: int, compute: Callable[[int, int], Bytes]) -> None:
        """`compute` takes an offset and a length. It must give the same bytes each time, and be quick."""
        self.layout = Layout([Tensor("bytes", "uint8", (size,))])
        self.finite = True
        self._compute = compute

    @property
    def data(self) -> Bytes:  # type: ignore[override]
        return self.chunk(0, self.layout.nbytes)

    def chunk(self, offset: int, length: int) -> Bytes:
        return self._compute(offset, length)


def check_finite(values: NDArray[Any], layout: Layout, offset: int, allowed: Mask | None = None) -> None:
    """Refuse `values`, the range of `layout` at `offset`, if any is NaN or infinite where that is not `allowed`."""
    fine = np.isfinite(values)
    if allowed is not None:
        fine |= allowed
    if not all_true(fine):
        first = int(fine.argmin())
        raise non_finite_error(layout.name_at(offset + first * values.itemsize), values[first])


def all_true(mask: Mask) -> bool:
    """As `mask.all()`, which NumPy does one element at a time whenever its result lies next to `mask` in memory."""
    return bool(np.count_nonzero(mask) == mask.size)


def non_finite_error(name: str, value: Any) -> TensorError:
    kind = "NaN" if np.isnan(value) else f"infinity, or a value too large for {value.dtype.name}"
    return TensorError(f"tensor {name!r} holds {kind}")


def mark_constants(model: Packed) -> Packed:
    """Mark the tensors that hold infinity or NaN, such as masks, as allowed to hold them."""
    views = model.views()
    return model.described_as(
        tensor._replace(non_finite=True) if is_float(tensor.dtype) and not _all_finite(views[tensor.name]) else tensor
        for tensor in model.layout.tensors
    )


def inherit(model: Packed, known: Layout | None) -> Packed:
    """`model` with the buffers, constants and ties of `known`, which a workflow loses when it computes with a dict."""
    if known is None or known.tensors == model.layout.tensors or known.difference(model.layout):
        return model
    views = model.views()
    earlier = {tensor.name: tensor for tensor in known.tensors}
    has_ties = any(tensor.tied_to for tensor in model.layout.tensors)
    tensors = []
    for tensor in model.layout.tensors:
        old = earlier[tensor.name]
        tensor = tensor._replace(buffer=tensor.buffer or old.buffer, non_finite=tensor.non_finite or old.non_finite)
        if old.tied_to and not (has_ties or old.loose_tie) and are_equal(views[old.name], views[old.tied_to]):
            tensor = tensor._replace(tied_to=old.tied_to)
        tensors.append(tensor)
    return model.described_as(tensors)


def _all_finite(values: NDArray[Any]) -> bool:
    flat = values.reshape(-1)
    return all(np.isfinite(flat[at : at + CHECK]).all() for at in range(0, flat.size, CHECK))


def pack(weights: object) -> Packed:
    """Copy a model: a mapping or a list of arrays or PyTorch tensors, an `nn.Module`, or a Keras model."""
    entries = model_entries(weights)
    return copy_into_layout(Layout(entries.tensors), entries.arrays)


def pack_arrays(arrays: Weights) -> Packed:
    """Copy arrays that are no model, and so have no ties or buffers to look for."""
    layout = Layout(Tensor(name, dtype_name(array.dtype), array.shape) for name, array in arrays.items())
    return copy_into_layout(layout, arrays)


def copy_into_layout(layout: Layout, arrays: Weights) -> Packed:
    """Copy arrays that have the names and shapes of `layout`."""
    data = allocate(layout.nbytes)
    views = layout.views(data)
    for name, array in arrays.items():
        views[name][...] = array
    return Packed(layout, data)


def to_torch(weights: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict on the same memory, bfloat16 included."""
    return {name: as_torch(value) if isinstance(value, np.ndarray) else value for name, value in weights.items()}
