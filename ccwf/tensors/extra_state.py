"""What a PyTorch module's `get_extra_state()` adds to its state dict, where that is no tensor.

Such a value is small, and its size may change from round to round. So it travels encoded within the description of an
empty tensor, and takes no room in the model's buffer.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ..codec import pack_value, unpack_value
from ..errors import Error, ProtocolError
from .arrays import Array, is_torch
from .layout import ITEM_SIZES, Tensor, TensorError, is_float, numpy_dtype
from .plain import MAX_DEPTH, Builder, Flattener


class _Encoded(msgspec.Struct, array_like=True):
    """A module's extra state as it lies in `Tensor.extra_state`: its tree of plain values, and its arrays."""

    tree: Any
    arrays: list[tuple[str, list[int], bytes]]
    """The dtype, shape and bytes of each."""


def is_extra_state(name: object, value: object) -> bool:
    if isinstance(value, np.ndarray) or not isinstance(name, str):
        return False
    return name.rpartition(".")[2] == "_extra_state" and not is_torch(value)


def describe_extra_state(name: str, value: object) -> Tensor:
    flattener = Flattener(name, exact=True)
    try:
        tree = flattener.flatten(value, name)
        return Tensor(name, "uint8", (0,), extra_state=encode_extra_state(tree, flattener.arrays))
    except UnicodeEncodeError:
        raise TensorError(f"{name} holds text that is not valid Unicode") from None
    except Error as error:
        raise TensorError(f"{error}. Change what get_extra_state() returns") from None


def extra_state_of(tensor: Tensor) -> Any:
    try:
        tree, arrays = decode_extra_state(tensor)
        return Builder(arrays, needs_torch=True).build(tree)
    except (ValueError, TypeError, LookupError):
        raise TensorError(f"the extra state {tensor.name!r} is malformed") from None


def mean_extra_state(tensors: Sequence[Tensor], weights: Sequence[float]) -> bytes | None:
    """Average the numbers and arrays in the sites' extra states. Returns None if they differ in anything else."""
    if all(tensor.extra_state == tensors[0].extra_state for tensor in tensors):
        return tensors[0].extra_state
    try:
        trees, arrays = zip(*map(decode_extra_state, tensors), strict=True)
        means = {key: _mean_array([own[key] for own in arrays], weights) for key in arrays[0]}
        return encode_extra_state(_mean_tree(trees, weights, 0), means)
    except (ValueError, TypeError, LookupError):
        return None


def _mean_tree(nodes: Sequence[Any], weights: Sequence[float], depth: int) -> Any:
    first = nodes[0]
    if depth <= MAX_DEPTH:
        if all(repr(node) == repr(first) for node in nodes):  # unlike ==, this finds NaN equal to NaN
            return first
        if all(type(node) in (int, float) and math.isfinite(node) for node in nodes):
            mean = float(np.average(nodes, weights=weights))
            return round(mean) if all(type(node) is int for node in nodes) else mean
        if all(type(node) is list for node in nodes):
            columns = list(zip(*nodes, strict=True))
            has_keys = first[0] in ("dict", "ordered dict") and all(node[1::2] == first[1::2] for node in nodes)
            if has_keys or first[0] in ("list", "tuple"):
                return [_mean_tree(column, weights, depth + 1) for column in columns]
    raise ValueError("the values have no mean")


def _mean_array(arrays: Sequence[Array], weights: Sequence[float]) -> Array:
    stacked = np.stack(arrays, casting="no")
    if all(array.tobytes() == arrays[0].tobytes() for array in arrays):
        return arrays[0]
    mean = np.average(stacked.astype(np.float64), axis=0, weights=weights)
    return np.asarray(mean if is_float(stacked.dtype.name) else np.rint(mean)).astype(stacked.dtype)


def encode_extra_state(tree: Any, arrays: dict[str, Array]) -> bytes:
    native = [array.astype(numpy_dtype(array.dtype.name)) for array in arrays.values()]
    return pack_value([tree, [(a.dtype.name, list(a.shape), a.tobytes()) for a in native]])


def decode_extra_state(tensor: Tensor) -> tuple[Any, dict[str, Array]]:
    try:
        encoded = msgspec.convert(unpack_value(tensor.extra_state or b""), _Encoded, builtin_types=[bytes])
    except (ProtocolError, msgspec.ValidationError):
        raise ValueError("not an encoded value") from None
    arrays = {}
    for index, (dtype, shape, data) in enumerate(encoded.arrays):
        if dtype not in ITEM_SIZES:
            raise ValueError("unknown dtype")
        arrays[str(index)] = np.frombuffer(data, numpy_dtype(dtype)).reshape(shape).copy()
    return encoded.tree, arrays
