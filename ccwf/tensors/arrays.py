"""From a framework's tensor to a NumPy array, and back."""

import importlib
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import Error
from .layout import ITEM_SIZES, MAX_DIMENSIONS, TensorError, numpy_dtype

Array: TypeAlias = NDArray[Any]

PIECE = 2**14  # numbers that are compared at a time, so that no copy of a large tensor is needed
QUANTISED = "Train the model in floating point, with fake quantisation if need be, and convert it afterwards"
_DTYPE_NAMES: dict[np.dtype[Any], str] = {}  # `dtype.name` takes microseconds, and a model may have 100,000 tensors


def as_array(name: object, value: object) -> Array:
    """`value` as an array of a dtype that a model can hold, on the same memory where that is the CPU's."""
    if not isinstance(name, str):
        raise TensorError(f"a tensor's name is a string, not {type(name).__name__}")
    if type(value) is np.ndarray:
        array = value
    elif is_torch(value):
        array = _from_torch(name, value)
    else:
        _refuse_lossy_conversion(name, value)
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            raise TensorError(f"tensor {name!r} is not an array, but a {type(value).__name__}") from None
    if dtype_name(array.dtype) not in ITEM_SIZES:
        raise _wrong_dtype(name, array.dtype.name)
    if array.ndim > MAX_DIMENSIONS:
        raise TensorError(f"tensor {name!r} has {array.ndim} dimensions, and at most {MAX_DIMENSIONS} can be sent")
    return array


def _refuse_lossy_conversion(name: str, value: object) -> None:
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TensorError(f"tensor {name!r} is a masked array. Give its values and its mask as two tensors")
    if hasattr(value, "toarray"):
        raise TensorError(f"tensor {name!r} is sparse. Make it dense with toarray()")
    if is_of_quantised_layer(name):
        raise TensorError(f"tensor {name!r} belongs to a quantised layer. {QUANTISED}")


def is_of_quantised_layer(name: str) -> bool:
    """PyTorch's quantised layers keep dtypes, tuples and objects of their own under such names."""
    return "_packed_params" in name or "_all_weight_values" in name


def _from_torch(name: str, tensor: Any) -> Array:
    torch: Any = sys.modules["torch"]
    if tensor.is_quantized:
        raise TensorError(f"tensor {name!r} is quantised. {QUANTISED}")
    if tensor.layout != torch.strided:
        remedy = "Make it dense with to_dense(), or register it as a buffer with persistent=False"
        raise TensorError(f"tensor {name!r} is sparse, with layout {tensor.layout}. {remedy}")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise TensorError(f"tensor {name!r} has no values yet. Load them, or run a lazy module once on an example")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ITEM_SIZES:
        raise _wrong_dtype(name, dtype)
    try:
        tensor = torch.Tensor.detach(tensor).cpu()
        if dtype == "bfloat16":  # NumPy has no such dtype of its own
            return np.asarray(tensor.resolve_neg().view(torch.int16).numpy().view(numpy_dtype(dtype)))
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, RuntimeError):
        raise TensorError(f"tensor {name!r} is a special {type(tensor).__name__}. Give it as a plain tensor") from None


def _wrong_dtype(name: str, dtype: str) -> TensorError:
    if dtype.startswith("complex"):
        remedy = "Give its real and imaginary parts as floats, as torch.view_as_real does"
    elif dtype.startswith("float"):
        remedy = "Convert it to float32"
    else:
        remedy = f"Use one of {', '.join(ITEM_SIZES)}"
    return TensorError(f"tensor {name!r} has dtype {dtype}. {remedy}")


def as_torch(array: Array) -> Any:
    """A tensor on the same memory."""
    torch = import_torch()
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def import_torch() -> Any:
    """Only for a job that has asked for PyTorch's tensors or files."""
    try:
        return importlib.import_module("torch")
    except ImportError:
        raise Error("the job needs PyTorch, which is not installed here. Install ccwf with its extra [torch]") from None


def is_torch(value: object, kind: str = "Tensor") -> bool:
    """Whether `value` is a `torch.<kind>`. This never imports PyTorch: if it is one, the job's code has."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def are_equal(first: Array | None, second: Array | None) -> bool:
    """Whether both exist, and have the same dtype, shape and bytes."""
    if first is None or second is None or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    bits = f"u{first.itemsize}"
    return np.array_equal(first.view(bits), second.view(bits))


def dtype_name(dtype: np.dtype[Any]) -> str:
    return _DTYPE_NAMES.get(dtype) or _DTYPE_NAMES.setdefault(dtype, dtype.name)
