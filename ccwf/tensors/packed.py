"""A snapshot of weights in one read-only buffer.

User code may change its input and go on changing what it returned, so weights are copied once on their way in
and once on their way out. Between the two they are only ever sliced.
"""

import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .layout import Layout, Tensor, TensorError, is_float, numpy_dtype

Weights: TypeAlias = dict[str, NDArray[Any]]
Bytes: TypeAlias = NDArray[np.uint8]

CHUNK = 512 * 1024  # bytes that are sealed, sent and reduced at a time
WINDOW = 16  # chunks that a site has on their way to it, from all peers together
_DTYPE_NAMES: dict[np.dtype[Any], str] = {}  # `dtype.name` takes microseconds, and a model may have 100,000 tensors


class Source(Protocol):
    """Where the bytes of a model are: in this process, or at the site that offered it."""

    layout: Layout

    async def read(self, offset: int, length: int) -> Bytes: ...

    async def load(self) -> "Packed": ...


class Packed:
    def __init__(self, layout: Layout, data: Bytes) -> None:
        self.layout = layout
        self.data = data
        data.flags.writeable = False

    async def read(self, offset: int, length: int) -> Bytes:
        return self.data[offset : offset + length]

    async def load(self) -> "Packed":
        return self

    def views(self) -> Weights:
        return _views(self.layout, self.data)

    def copy(self) -> Weights:
        return {name: view.copy() for name, view in self.views().items()}

    def check_finite(self) -> None:
        for offset, length, dtype in self.layout.ranges(CHUNK):
            if is_float(dtype):
                check_finite(self.data[offset : offset + length].view(numpy_dtype(dtype)), self.layout, offset)


def check_finite(values: NDArray[Any], layout: Layout, offset: int) -> None:
    """Refuse `values`, the range of `layout` at `offset`, if any is NaN or infinite."""
    finite = np.isfinite(values)
    if not finite.all():
        first = int(finite.argmin())
        kind = "NaN" if np.isnan(values[first]) else f"infinity, or a value too large for {values.dtype.name}"
        raise TensorError(f"tensor {layout.name_at(offset + first * values.itemsize)!r} holds {kind}")


def pack(weights: object, like: Layout | None = None) -> Packed:
    """Copy a mapping of arrays or PyTorch tensors, or an `nn.Module`. `like` gives the names, shapes and dtypes."""
    if not isinstance(weights, Mapping) and callable(state_dict := getattr(weights, "state_dict", None)):
        weights = state_dict()
    if not isinstance(weights, Mapping):
        raise TensorError(f"weights are a dict from names to arrays, not {type(weights).__name__}")
    arrays = {name: as_array(name, value) for name, value in weights.items()}
    layout = Layout(Tensor(name, _dtype_name(array.dtype), array.shape) for name, array in arrays.items())
    if like is not None:
        # Arithmetic often widens a dtype, so an update is cast back, and only names and shapes can differ.
        dtypes = {tensor.name: tensor.dtype for tensor in like.tensors}
        cast = (tensor._replace(dtype=dtypes.get(tensor.name, tensor.dtype)) for tensor in layout.tensors)
        if difference := like.difference(Layout(cast)):
            raise TensorError(difference)
        layout = like
    data = np.empty(layout.nbytes, np.uint8)
    for name, view in _views(layout, data).items():
        _store(name, arrays[name], view)
    return Packed(layout, data)


def as_array(name: object, value: object) -> NDArray[Any]:
    if not isinstance(name, str):
        raise TensorError(f"a tensor's name is a string, not {name!r}")
    if is_torch(value):
        torch: Any = sys.modules["torch"]
        tensor = torch.Tensor.detach(value).cpu()
        if tensor.dtype == torch.bfloat16:  # NumPy has no such dtype of its own
            return np.asarray(tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16")))
        return np.asarray(tensor.numpy(force=True))
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TensorError(f"tensor {name!r} is not an array: {error}") from None


def as_torch(array: NDArray[Any]) -> Any:
    """A tensor on the same memory."""
    torch: Any = sys.modules["torch"]
    if _dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_torch(value: object) -> bool:
    """The engine never imports PyTorch: if a value is one of its tensors, the job's code has."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, dtype.name)


def _views(layout: Layout, data: Bytes) -> Weights:
    dtypes = {name: numpy_dtype(name) for name in {tensor.dtype for tensor in layout.tensors}}
    return {name: np.ndarray(shape, dtypes[dtype], data, layout.offsets[name]) for name, dtype, shape in layout.tensors}


def _store(name: str, array: NDArray[Any], view: NDArray[Any]) -> None:
    if array.dtype == view.dtype:
        view[...] = array
        return
    with np.errstate(all="ignore"):  # a float that overflows becomes infinite, and is refused by name later
        if is_float(view.dtype.name):
            view[...] = array
            return
        whole = np.rint(array) if is_float(array.dtype.name) else array
        view[...] = whole
    if not np.array_equal(view, whole):
        raise TensorError(f"tensor {name!r} holds NaN, or a value that does not fit {view.dtype.name}")
