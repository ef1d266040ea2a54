"""The public terms of a `private_sum`."""

import math
from typing import NamedTuple

STEPS = 2**24  # of the grid, in one sigma of the noise


class PatientSumTerms(NamedTuple):
    """How the rows that a function yields for a `private_sum` become one vector of integers. All of it is public."""

    shapes: dict[str, tuple[int, ...]]
    """Those of one row's arrays, in the order of the vector."""
    clip: float
    rho: float
    patient_column: str | None = None
    """Where the site's policy says that its tables have their patients' ids."""
    counts_patients: bool = False
    """Whether the rows' arrays are ignored, and each patient's vector is the number 1."""


def grid_step(terms: PatientSumTerms) -> float:
    """What one unit of the integers stands for."""
    return terms.clip / math.sqrt(2 * terms.rho) / STEPS


def vector_size(terms: PatientSumTerms) -> int:
    return sum(math.prod(shape) for shape in terms.shapes.values())
