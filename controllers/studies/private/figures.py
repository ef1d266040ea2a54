"""The output of private statistics. It is made from noisy totals alone, so nothing that is done here costs privacy."""

import math
from typing import Any

import numpy as np

from .totals import BINS, BoundedColumn, Floats, ListedColumn, Totals

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
CLEAR = 3  # a count or a variance is used only if it is so many times its own noise
_TRIALS = 400  # of further noise, whose effect on a figure estimates that figure's noise to some 4%


class NoisyFigures:
    """Turns the totals into the shape of `statistics`, with the key "noise" beside the figures that it is about."""

    def __init__(self, layout: Totals, noise: float) -> None:
        """`noise` is the standard deviation of each total."""
        self._layout = layout
        self._noise = noise
        self._withheld = [{"what": "all correlations", "why": "statistics with epsilon has none"}]
        self._rng = np.random.default_rng(0)  # not for privacy: the same totals must give the same output

    def output(self, totals: Floats) -> dict[str, Any]:
        by, groups = self._layout.by, self._layout.groups
        output = self._group(totals.sum(axis=0), self._noise * math.sqrt(len(totals)), "")
        output["correlations"] = {}
        if by:
            lines = zip(groups, totals[1:], strict=True)
            output["by"] = by
            output["groups"] = {name: self._group(line, self._noise, f" where {by} is {name}") for name, line in lines}
        return output | {"withheld": self._withheld}

    def _group(self, line: Floats, noise: float, where: str) -> dict[str, Any]:
        columns = {}
        for name, totals in self._layout.by_column(line).items():
            column = self._layout.columns[name]
            shown: dict[str, Any] = {"count": _whole(line[0] - totals[0]), "missing": _whole(totals[0])}
            noises: dict[str, Any] = {"count": noise * math.sqrt(2), "missing": noise}
            if isinstance(column, ListedColumn):
                shown["levels"] = dict(zip(column.levels, map(_whole, totals[1:]), strict=True))
                noises["levels"] = noise
            else:
                estimates, spreads = self._estimates(column, line[0], totals, noise, name + where)
                edges = [None, *column.edges[1:-1].tolist(), None]
                shown |= estimates | {"histogram": {"edges": edges, "counts": [*map(_whole, totals[1 : 1 + BINS])]}}
                shown["bounds"] = [column.low, column.high]
                noises |= spreads | {"histogram": noise}
            columns[name] = shown | {"noise": noises}
        return {"rows": _whole(line[0]), "columns": columns, "noise": {"rows": noise}}

    def _estimates(
        self, column: BoundedColumn, patients: float, totals: Floats, noise: float, name: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The mean, std and quantiles, and in the same shape their noise."""
        count = patients - totals[0]
        if count < CLEAR * noise * math.sqrt(2):
            self._withhold(f"the mean, std and quantiles of {name}", "its count is too small beside the noise")
            return _named(None, None, [None] * len(QUANTILES)), _named(None, None, [None] * len(QUANTILES))

        # The first trial is the totals as they are.
        further = self._rng.normal(0, noise, (_TRIALS, 1 + len(totals)))
        further[0] = 0
        trials = totals + further[:, 1:]
        counts = np.maximum(patients + further[:, 0] - trials[:, 0], noise)
        z = np.clip(trials[:, -2] / counts, -1, 1)
        variances = (trials[:, -1] / counts + 1) / 2 - z**2
        half = (column.high - column.low) / 2
        means = column.low + half * (z + 1)
        stds = half * np.sqrt(np.clip(variances, 0, 1))
        quantiles = _quantiles(trials[:, 1 : 1 + BINS], counts, column.edges)

        shown = _named(float(means[0]), float(stds[0]), quantiles[0].tolist())
        noises = _named(half * float(z.std()), half * float((stds / half).std()), quantiles.std(axis=0).tolist())
        if variances[0] < CLEAR * variances.std():
            self._withhold(f"the std of {name}", "it is too small beside the noise. Narrower bounds would help")
            shown["std"] = noises["std"] = None
        # Noise in empty bins can outweigh the few patients beyond a quantile, and move it by more than the trials show.
        noise_of_a_side = noise * math.sqrt(BINS) / 2  # of the count in the bins on one side, at most
        for share in QUANTILES:
            if min(share, 1 - share) * count < CLEAR * noise_of_a_side:
                self._withhold(f"the quantile {share} of {name}", "too few patients lie beyond it, beside the noise")
                shown["quantiles"][str(share)] = noises["quantiles"][str(share)] = None
        return shown, noises

    def _withhold(self, what: str, why: str) -> None:
        self._withheld.append({"what": what, "why": why})


def _quantiles(bins: Floats, counts: Floats, edges: Floats) -> Floats:
    """For each trial, the quantiles of its histogram, with the values spread evenly in each bin.

    Negative counts are kept, since raising them to 0 would fill the empty bins, and so push the quantiles outwards.
    """
    below = np.cumsum(bins + (counts - bins.sum(axis=1))[:, None] / BINS, axis=1) / counts[:, None]
    shares = np.sort(np.clip(np.column_stack([np.zeros(len(bins)), below]), 0, 1), axis=1)
    return np.array([np.interp(QUANTILES, each, edges) for each in shares])


def _named(mean: float | None, std: float | None, quantiles: list[Any]) -> dict[str, Any]:
    return {"mean": mean, "std": std, "quantiles": dict(zip(map(str, QUANTILES), quantiles, strict=True))}


def _whole(count: float) -> int:
    return max(round(float(count)), 0)
