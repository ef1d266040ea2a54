"""Newton's method on a likelihood that is a sum over the sites.

Every site runs this loop on the same totals, and must come to the same next point and the same decisions, bit for bit.
So it uses only operations that IEEE 754 rounds one way: +, -, *, / and square roots of single numbers, and `math.fsum`.
It has no matrix product, `np.sum`, `exp` or `log`, whose last bit depends on the processor and the library.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.float64]

MAX_POINTS = 100  # an ordinary fit takes under 10, and one that separates about 30
# The sizes of steps assume that each column has a spread of about 1.
_LAST_STEP = 1e-10
_SAFE_STEP = 1e-5  # changes the deviance by so little that rounding may hide the gain
_COLLINEAR = 1e-10  # the share of a column's variance that the columns before it leave unexplained
_FLAT = 1e-10  # the share of a column's information at the start that is left
_ROUNDING = 1e-13  # the share of a column's variance that may be an error of rounding
_FLAT_STEPS = 3  # one step may overshoot a steep maximum, so it takes several to tell that there is none


class Derivatives(NamedTuple):
    """The deviance at one point, and the log-likelihood's gradient and negative Hessian there."""

    deviance: float
    score: Floats
    information: Floats


class Maximum(NamedTuple):
    """Where the likelihood is greatest, with the inverse of the information."""

    point: Floats
    covariance: Floats
    deviance: float


class NoMaximum(Exception):
    """The fit has no answer. `columns` has the places of the columns that are the cause."""

    def __init__(self, columns: Iterable[int]) -> None:
        self.columns = [int(column) for column in columns]


class CollinearColumns(NoMaximum):
    """One column is a linear function of the others, or nearly."""


class Separation(NoMaximum):
    """The likelihood keeps growing as these coefficients go to infinity."""


class NoConvergence(NoMaximum):
    """These coefficients still moved after `MAX_POINTS` points."""


async def maximize(derivatives_at: Callable[[Floats], Awaitable[Derivatives]], start: Floats) -> Maximum:
    """Find the maximum of a concave likelihood. A step that goes too far is halved. Raises `NoMaximum`."""
    point, here = start, await derivatives_at(start)
    variances = here.information.diagonal()
    covariance, pivots = _invert(here.information, _COLLINEAR * variances)
    least_pivots = np.maximum(_FLAT * pivots, _ROUNDING * variances)
    step = _product(covariance, here.score)
    steps_taken = 0
    flat_steps: set[int] = set()
    for _ in range(MAX_POINTS):
        there = await derivatives_at(point + step)
        if _size(step) > _SAFE_STEP and there.deviance > here.deviance * (1 + 1e-10):
            step = step / 2
            continue
        try:
            covariance, _ = _invert(there.information, least_pivots)
        except CollinearColumns:
            flat_steps.add(steps_taken)
            if len(flat_steps) == _FLAT_STEPS:
                raise Separation(_moved_by(step)) from None
            step = step / 2
            continue
        point, here = point + step, there
        steps_taken += 1
        step = _product(covariance, here.score)
        if _size(step) <= _LAST_STEP * max(1.0, _size(point)):
            return Maximum(point + step, covariance, here.deviance)
    raise NoConvergence(_moved_by(step))


def _invert(matrix: Floats, least_pivots: Floats) -> tuple[Floats, Floats]:
    """Return the inverse of a symmetric matrix and its pivots, by the sweep operator.

    Raises `CollinearColumns` at the first pivot that is too small. Its column then holds its fit by those before.
    """
    swept = matrix.copy()
    pivots = np.empty(len(matrix))
    for place, least in enumerate(least_pivots):
        pivot = pivots[place] = swept[place, place]
        column = swept[:, place].copy()
        if not pivot > least:
            spreads = np.sqrt(np.abs(matrix.diagonal()))
            takes_part = np.abs(column[:place]) * spreads[:place] > 1e-4 * spreads[place]
            raise CollinearColumns([*np.flatnonzero(takes_part), place])
        swept -= np.multiply.outer(column, column) / pivot
        swept[place, :] = swept[:, place] = column / pivot
        swept[place, place] = -1 / pivot
    return -swept, pivots


def _product(matrix: Floats, vector: Floats) -> Floats:
    return np.array([math.fsum(row) for row in (matrix * vector).tolist()])


def _size(vector: Floats) -> float:
    return float(np.abs(vector).max())


def _moved_by(step: Floats) -> list[int]:
    return [place for place, change in enumerate(step) if abs(change) >= _size(step) / 20]
