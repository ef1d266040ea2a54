"""The numbers in a module's extra state, as a vector whose sum over the sites gives their mean.

The vector has two halves: the change of each number, and a 1 for each that has turned from an integer into a float.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array
from ..average import Floats
from ..extra_state import decode_extra_state, encode_extra_state
from ..layout import Tensor, TensorError, is_float

MAX_WHOLE_CHANGE = 2**48  # of an integer, so that float64 still gives its mean to the nearest one

Number = int | float


def change_of_numbers(before: Tensor, after: Tensor) -> Floats:
    """The vector for an update. Raises a TensorError if more than numbers has changed."""
    old_rest, old = _taken_apart(before)
    new_rest, new = _taken_apart(after)
    remedy = "Keep it the same, or leave it out of the updates"
    if new_rest != old_rest:
        problem = "has changed in more than numbers, so it has no average in integers"
        raise TensorError(f"the extra state {before.name!r} {problem}. {remedy}")
    pairs = list(zip(old, new, strict=True))
    changes = [0 if repr(was) == repr(now) else now - was for was, now in pairs]
    if any(abs(change) >= MAX_WHOLE_CHANGE if type(change) is int else not math.isfinite(change) for change in changes):
        raise TensorError(f"a number in the extra state {before.name!r} has changed too much to be summed. {remedy}")
    return np.array([*changes, *(type(was) is int and type(now) is float for was, now in pairs)], np.float64)


def with_mean_change(before: Tensor, mean: Floats) -> bytes:
    """The extra state after the change that the mean of the sites' vectors stands for."""
    halves = zip(*mean.reshape(2, -1).tolist(), strict=True)

    def changed(number: Number) -> Number:
        change, turned_float = next(halves)
        if type(number) is int and not turned_float:
            odd = number % 2  # so that a tie goes to the even result
            return number - odd + round(float(change) + odd)
        return number + change if change or turned_float else number

    return _replace_numbers(before, changed)


def _taken_apart(tensor: Tensor) -> tuple[bytes, list[Number]]:
    """The extra state with 0 for each number, and those numbers."""
    numbers: list[Number] = []

    def take(number: Number) -> Number:
        numbers.append(number)
        return 0

    return _replace_numbers(tensor, take), numbers


def _replace_numbers(tensor: Tensor, replace: Callable[[Number], Number]) -> bytes:
    def in_tree(node: Any) -> Any:
        match node:
            case ["list" | "tuple" as kind, *items]:
                return [kind, *map(in_tree, items)]
            case ["dict" | "ordered dict" as kind, *items]:  # keys and values alternate
                return [kind, *(in_tree(item) if index % 2 else item for index, item in enumerate(items))]
        return replace(node) if type(node) in (int, float) else node

    def in_array(array: Array) -> Array:
        kind = float if is_float(array.dtype.name) else int
        return np.array([replace(kind(number)) for number in array.flat], array.dtype).reshape(array.shape)

    try:
        tree, arrays = decode_extra_state(tensor)
        return encode_extra_state(in_tree(tree), {key: in_array(array) for key, array in arrays.items()})
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise TensorError(f"the extra state {tensor.name!r} is malformed") from None
