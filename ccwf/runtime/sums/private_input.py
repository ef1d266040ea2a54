"""A site's input to a `private_sum`: the sum of its patients' clipped vectors, plus all of the noise.

This is the only code in the job process that sees that sum without its noise.
"""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from ...errors import Error, ProtocolError
from ...execution.call_values import PackedValue, value_for_workflow
from ...tensors.arrays import Array
from ...tensors.average import Offload
from ...tensors.layout import MAX_DIMENSIONS
from ...tensors.patients.terms import STEPS, PatientSumTerms, grid_step, vector_size
from .discrete_gaussian import discrete_gaussian
from .exact_encoding import MAX_ARRAYS, MAX_NAME, ExactEncoding, SummedArray
from .rings import Vector

MAX_NUMBERS = 2**22  # in one private sum
MIN_RHO, MAX_RHO = 1e-12, 1e3  # between which a clipped vector has steps on the grid, and its square fits 63 bits
MIN_CLIP, MAX_CLIP = 1e-100, 1e100


@dataclass(frozen=True)
class PrivateInput:
    """One call of `private_sum` at a site, whose function runs only if the outbox has no input to send again."""

    terms: PatientSumTerms
    run_function: Callable[[], Awaitable[PackedValue]]
    offload: Offload

    @property
    def encoding(self) -> ExactEncoding:
        return ExactEncoding(tuple(SummedArray(True, name, shape) for name, shape in self.terms.shapes.items()))

    async def vector(self) -> Vector:
        """Compute a new input, with new noise. The caller must have paid for it."""
        # The noise comes first, so the time that it takes has nothing to do with the data.
        noisy: Array = await self.offload(discrete_gaussian, vector_size(self.terms), STEPS)
        exact = value_for_workflow(await self.run_function())
        if not isinstance(exact, np.ndarray) or (exact.dtype, exact.shape) != (noisy.dtype, noisy.shape):
            raise ProtocolError("the executor's process sent a malformed sum")
        noisy += exact
        return noisy.astype("<i8", copy=False).view(np.uint8)

    def decode(self, total: Vector) -> dict[str, Array]:
        step = grid_step(self.terms)
        return {name: np.asarray(steps * step) for name, steps in self.encoding.decode(total).items()}


def checked_terms(shapes: object, clip: object, rho: object, patient_column: str | None) -> PatientSumTerms:
    """Check the arguments of `private_sum`. The arrays are sorted by name, as in every sum."""
    usage = "the `shapes` of a private_sum are a dict from names to the shapes of one row, such as {'w': (3,), 'n': ()}"
    if counts_patients := shapes is None:
        shapes = {"patients": ()}
    if not isinstance(shapes, Mapping) or not all(isinstance(name, str) and _is_shape(shapes[name]) for name in shapes):
        raise Error(usage)
    if len(shapes) > MAX_ARRAYS or any(len(name) > MAX_NAME for name in shapes):
        raise Error(f"a private_sum has at most {MAX_ARRAYS:,} arrays, whose names have up to {MAX_NAME} characters")
    terms = PatientSumTerms(
        {str(name): tuple(map(int, shapes[name])) for name in sorted(shapes)},
        _number("clip", clip, MIN_CLIP, MAX_CLIP),
        _number("rho", rho, MIN_RHO, MAX_RHO),
        patient_column,
        counts_patients,
    )
    if not 1 <= (size := vector_size(terms)) <= MAX_NUMBERS:
        raise Error(f"a private_sum has 1 to {MAX_NUMBERS:,} numbers, and its `shapes` have {size:,}")
    return terms


def _is_shape(shape: object) -> bool:
    if not isinstance(shape, tuple | list) or len(shape) >= MAX_DIMENSIONS:
        return False
    return all(isinstance(length, Integral) and 0 <= int(length) <= 2**62 for length in shape)


def _number(name: str, given: Any, low: float, high: float) -> float:
    number = float(given) if isinstance(given, Real) and not isinstance(given, bool) else math.nan
    if not low <= number <= high:
        raise Error(f"the `{name}` of a private_sum is a number from {low:g} to {high:g}")
    return number
