"""A snapshot of weights in one read-only buffer.

User code may change its input and go on changing what it returned, so weights are copied once on their way in
and once on their way out. Between the two they are only ever sliced.
"""

import importlib
import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import Error, shareable
from .buffers import LARGE, Bytes, allocate
from .layout import ITEM_SIZES, Layout, Tensor, TensorError, is_float, numpy_dtype

Weights: TypeAlias = dict[str, NDArray[Any]]

CHUNK = 4 * 2**20  # bytes that are sealed, sent and reduced at a time
WINDOW = 4  # chunks that a site has on their way to it, from all peers together
CHECK = 2**19  # bytes that are checked at a time, so that the verdicts stay in the processor's cache
APART = 2**16  # a smaller tensor is copied on its own, so that code which keeps it does not keep a whole model
_DTYPE_NAMES: dict[np.dtype[Any], str] = {}  # `dtype.name` takes microseconds, and a model may have 100,000 tensors


class Source(Protocol):
    """Where the bytes of a model are: in this process, or at the site that offered it."""

    layout: Layout

    async def read(self, offset: int, length: int) -> Bytes: ...

    async def load(self) -> "Packed": ...


class Packed:
    def __init__(self, layout: Layout, data: Bytes, finite: bool = False) -> None:
        """`finite` says that the values have been checked already."""
        self.layout, self.data, self._finite = layout, data, finite
        data.flags.writeable = False

    async def read(self, offset: int, length: int) -> Bytes:
        return self.data[offset : offset + length]

    async def load(self) -> "Packed":
        return self

    def views(self) -> Weights:
        return self.layout.views(self.data)

    def copy(self) -> Weights:
        if self.data.size < LARGE:
            return {name: view.copy() for name, view in self.views().items()}
        copies = self.layout.views(allocate(self.data.size))
        for name, view in self.views().items():
            if view.nbytes < APART:
                copies[name] = view.copy()
            else:
                copies[name][...] = view
        return copies

    def check_finite(self) -> None:
        for offset, length, dtype in () if self._finite else self.layout.ranges(CHECK):
            if is_float(dtype):
                check_finite(self.data[offset : offset + length].view(numpy_dtype(dtype)), self.layout, offset)
        self._finite = True


def check_finite(values: NDArray[Any], layout: Layout, offset: int) -> None:
    """Refuse `values`, the range of `layout` at `offset`, if any is NaN or infinite."""
    finite = np.isfinite(values)
    if not finite.all():
        first = int(finite.argmin())
        kind = "NaN" if np.isnan(values[first]) else f"infinity, or a value too large for {values.dtype.name}"
        raise TensorError(f"tensor {layout.name_at(offset + first * values.itemsize)!r} holds {kind}")


def pack(weights: object) -> Packed:
    """Copy a mapping of arrays or PyTorch tensors, or an `nn.Module`."""
    arrays = _arrays(weights)
    layout = Layout(Tensor(name, _dtype_name(array.dtype), array.shape) for name, array in arrays.items())
    data = allocate(layout.nbytes)
    for name, view in layout.views(data).items():
        view[...] = arrays[name]
    return Packed(layout, data)


def pack_update(weights: object, base: Packed, difference: bool = False) -> tuple[Packed, tuple[str, ...]]:
    """Copy what training made of `base`, in its dtypes. Also names the tensors left out, which stay as they are."""
    arrays, layout = _arrays(weights), base.layout
    if stranger := next((name for name in arrays if name not in layout.offsets), None):
        raise TensorError(f"tensor {stranger!r} is not in the model")
    if not arrays:
        raise TensorError(f"tensor {layout.tensors[0].name!r} is missing, like all others")
    data = allocate(layout.nbytes)
    before = base.views() if difference or len(arrays) < len(layout.tensors) else {}
    for name, view in layout.views(data).items():
        if (array := arrays.get(name)) is None:
            view[...] = before[name]
        elif array.shape != view.shape:
            raise TensorError(f"tensor {name!r} has shape {array.shape}, not {view.shape}")
        elif _dtype_name(array.dtype) not in ITEM_SIZES:
            raise TensorError(f"tensor {name!r} has dtype {array.dtype}, not {view.dtype}")
        else:
            _store(name, _add(before[name], array) if difference else array, view)
    return Packed(layout, data), tuple(tensor.name for tensor in layout.tensors if tensor.name not in arrays)


def _arrays(weights: object) -> Weights:
    if not isinstance(weights, Mapping) and callable(state_dict := getattr(weights, "state_dict", None)):
        weights = state_dict()
    if not isinstance(weights, Mapping):
        raise TensorError(f"weights are a dict from names to arrays, not {type(weights).__name__}")
    return {name: as_array(name, value) for name, value in weights.items()}


def _add(before: NDArray[Any], change: NDArray[Any]) -> NDArray[Any]:
    wide = np.float64 if is_float(_dtype_name(before.dtype)) or is_float(_dtype_name(change.dtype)) else np.int64
    with np.errstate(all="ignore"):
        return np.asarray(before.astype(wide) + change.astype(wide))


def as_array(name: object, value: object) -> NDArray[Any]:
    if not isinstance(name, str):
        raise shareable(TensorError(f"a tensor's name is a string, not {name!r}"), "a tensor's name is a string")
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
    torch = import_torch()
    if _dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_torch(weights: Weights) -> dict[str, Any]:
    """A state dict on the same memory, bfloat16 included."""
    return {name: as_torch(array) for name, array in weights.items()}


def import_torch() -> Any:
    """Only for a job that has asked for PyTorch's tensors or files."""
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise Error("the job needs PyTorch, which is not installed here. Install ccwf with its extra [torch]") from None


def is_torch(value: object) -> bool:
    """The engine never imports PyTorch: if a value is one of its tensors, the job's code has."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, dtype.name)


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
