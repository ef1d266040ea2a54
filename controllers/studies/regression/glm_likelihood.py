"""One site's share of the likelihood of a generalized linear model, with the family's canonical link."""

from collections.abc import Callable, Iterator

import numpy as np

from .newton import Derivatives, Floats

_BLOCK = 8192  # rows that are worked on at once, so that they stay in the processor's cache
# The mean of a count is cut at exp(60), where a sum still holds it. No count is near that, so the step is halved.
_MAX_LOG_MEAN = 60.0

_Terms = tuple[Floats, Floats, Floats]
"""Each row's deviance, residual and weight."""


def _gaussian(outcome: Floats, linear: Floats) -> _Terms:
    residual = outcome - linear
    return residual**2, residual, np.ones_like(residual)


def _binomial(outcome: Floats, linear: Floats) -> _Terms:
    """Works with the less likely outcome's probability, which keeps its digits where the other's rounds to 1."""
    sign = 2 * outcome - 1
    margin = sign * linear
    odds = np.exp(-np.abs(margin))
    lesser = odds / (1 + odds)
    deviance = 2 * (np.log1p(odds) + np.maximum(-margin, 0))
    return deviance, sign * np.where(margin > 0, lesser, 1 - lesser), lesser * (1 - lesser)


def _poisson(outcome: Floats, linear: Floats) -> _Terms:
    linear = np.minimum(linear, _MAX_LOG_MEAN)
    mean = np.exp(linear)
    excess = linear - np.log(np.where(outcome > 0, outcome, 1))
    return 2 * np.where(outcome > 0, outcome * (np.expm1(excess) - excess), mean), outcome - mean, mean


_FAMILIES: dict[str, Callable[[Floats, Floats], _Terms]] = {
    "gaussian": _gaussian,
    "binomial": _binomial,
    "poisson": _poisson,
}


class GlmLikelihood:
    """A site's rows in a GLM. `columns` has a row for each predictor, and the intercept is the first coefficient."""

    def __init__(self, family: str, columns: Floats, outcome: Floats, offset: Floats) -> None:
        self._terms = _FAMILIES[family]
        self._columns = columns
        self._outcome = outcome
        self._offset = offset

    def derivatives(self, point: Floats) -> Derivatives:
        deviance, score, information = 0.0, np.zeros(len(point)), np.zeros((len(point), len(point)))
        for block, (deviances, residuals, weights) in self._blocks(point):
            deviance += float(deviances.sum())
            score += block @ residuals
            block *= np.sqrt(weights)
            information += block @ block.T
        return Derivatives(deviance, score, information)

    def weighted_rows(self, point: Floats) -> Iterator[tuple[Floats, Floats]]:
        for block, (_, residuals, weights) in self._blocks(point):
            block *= np.sqrt(weights)
            yield block, residuals

    def _blocks(self, point: Floats) -> Iterator[tuple[Floats, _Terms]]:
        """Each block is a new array, whose first row is the intercept's."""
        for first in range(0, len(self._outcome), _BLOCK):
            rows = slice(first, first + _BLOCK)
            outcome = self._outcome[rows]
            block = np.vstack([np.ones_like(outcome), self._columns[:, rows]])
            yield block, self._terms(outcome, point @ block + self._offset[rows])
