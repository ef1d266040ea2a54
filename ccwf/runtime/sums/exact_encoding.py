"""A dict of arrays as a vector of integers whose sum is exact, with no scale for the sites to agree on.

The floats come first, each as a multiple of 2^-128 in 256 bits. The integers follow, in 64 bits. Within each of the
two parts, the arrays are sorted by name.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from ...errors import Error, shareable
from ...tensors.arrays import Array, as_array
from ...tensors.layout import TensorError
from .rings import Ring, Vector

MAX_NUMBERS = 2**20  # in one sum
MAX_ARRAYS = 1000
MAX_NAME = 200  # characters
_FLOATS = Ring(256)
_INTEGERS = Ring(64)
_FRACTION = 128  # bits after the point
_FLOAT_BYTES = _FLOATS.bits // 8


class SummedArray(NamedTuple):
    """What all sites must agree on for one array of a sum."""

    is_integer: bool
    name: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name!r} of {'integers' if self.is_integer else 'floats'} with the shape {self.shape}"


class ExactEncoding(NamedTuple):
    """The places of a sum's arrays in its vector."""

    arrays: tuple[SummedArray, ...]

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> Self:
        return cls(tuple(sorted(SummedArray(_is_integer(array), name, array.shape) for name, array in arrays.items())))

    @property
    def nbytes(self) -> int:
        return self._count(integers=False) * _FLOAT_BYTES + self._count(integers=True) * _INTEGERS.bits // 8

    def parts(self) -> list[tuple[Ring, slice]]:
        """Each ring, with the bytes of the vector that are in it."""
        border = self._count(integers=False) * _FLOAT_BYTES
        return [(_FLOATS, slice(0, border)), (_INTEGERS, slice(border, self.nbytes))]

    def encode(self, arrays: Mapping[str, Array]) -> Vector:
        """`arrays` must come from `checked_arrays`."""
        pieces = []
        for entry in self.arrays:
            values = arrays[entry.name].ravel()
            if entry.is_integer:
                pieces.append(values.astype("<i8").tobytes())
            else:
                multiples = np.rint(np.ldexp(values, _FRACTION)).tolist()
                pieces += [int(multiple).to_bytes(_FLOAT_BYTES, "little", signed=True) for multiple in multiples]
        return np.frombuffer(b"".join(pieces), np.uint8)

    def decode(self, vector: Vector) -> dict[str, Array]:
        """Return arrays of int64 and float64. Each float is the nearest to its exact value."""
        floats, integers = (vector[where].tobytes() for _, where in self.parts())
        multiples = (
            int.from_bytes(floats[at : at + _FLOAT_BYTES], "little", signed=True)
            for at in range(0, len(floats), _FLOAT_BYTES)
        )
        unit = 2**_FRACTION
        rest: dict[bool, Array] = {
            False: np.fromiter((multiple / unit for multiple in multiples), np.float64),
            True: np.frombuffer(integers, "<i8").astype(np.int64),
        }
        arrays = {}
        for entry in self.arrays:
            values, rest[entry.is_integer] = np.split(rest[entry.is_integer], [math.prod(entry.shape)])
            arrays[entry.name] = values.reshape(entry.shape)
        return arrays

    def add(self, total: Vector, other: Vector) -> None:
        for ring, where in self.parts():
            ring.add(total[where], other[where])

    def _count(self, *, integers: bool) -> int:
        return sum(math.prod(entry.shape) for entry in self.arrays if entry.is_integer == integers)


def checked_arrays(given: Mapping[str, Any], sites: int) -> dict[str, Array]:
    """Copy what a workflow wants to sum, as int64 and float64. Raises an Error unless its sum is sure to be exact.

    A name may come from the site's data, so the text that leaves the site has none.
    """
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and len(name) <= MAX_NAME for name in given):
        raise Error(f"sum takes a dict of arrays or numbers, whose keys are text of up to {MAX_NAME} characters")
    if len(given) > MAX_ARRAYS:
        raise Error(f"a sum has at most {MAX_ARRAYS:,} arrays")
    arrays = {str(name): _as_numbers(name, value) for name, value in given.items()}
    if sum(array.size for array in arrays.values()) > MAX_NUMBERS:
        raise Error(f"a sum has at most {MAX_NUMBERS:,} numbers")
    return {name: _within_range(name, array, sites) for name, array in arrays.items()}


def _as_numbers(name: str, value: object) -> Array:
    try:
        return as_array(name, value)
    except TensorError as error:
        problem = "is not an array of floats, booleans or integers of up to 64 bits"
        raise shareable(Error(f"cannot sum: {error}"), f"an array to sum {problem}") from None


def _within_range(name: str, array: Array, sites: int) -> Array:
    if _is_integer(array):
        power = _INTEGERS.bits - 1
        peak = Fraction(max(int(array.max(initial=0)), -int(array.min(initial=0))))
    else:
        array = array.astype(np.float64, copy=False)
        if not np.isfinite(array).all():
            raise _fault(name, "holds NaN or infinity")
        power = _FLOATS.bits - 1 - _FRACTION
        peak = Fraction(float(np.abs(array).max(initial=0)))
    if peak * sites >= 2**power:
        raise _fault(name, f"holds a number whose size is 2^{power} / {sites} or more, so that the sum could overflow")
    return array.astype(np.int64 if _is_integer(array) else np.float64)


def _is_integer(array: Array) -> bool:
    return array.dtype.kind in "biu"


def _fault(name: str, problem: str) -> Error:
    return shareable(Error(f"the array {name!r} of a sum {problem}"), f"an array of a sum {problem}")
