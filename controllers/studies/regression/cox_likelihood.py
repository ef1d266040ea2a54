"""One site's share of a Cox model's partial likelihood. The site is one stratum, and ties follow Efron."""

import itertools

import numpy as np

from .newton import Derivatives, Floats

_SPAN = 200.0  # of the linear predictor, over which one scale keeps exp from overflow and underflow


class CoxLikelihood:
    """A site's rows in a Cox model. `columns` has a row for each predictor.

    The rows are kept latest first, in groups: those that join the risk set at each event time.
    A risk set is then a running sum over the groups.
    """

    def __init__(self, columns: Floats, time: Floats, event: Floats) -> None:
        event_times, ties = np.unique(-time[event == 1], return_counts=True)
        order = np.argsort(-time, kind="stable")
        group = np.searchsorted(event_times, -time[order])
        is_at_risk = group < len(event_times)  # the others were censored before the first event
        self._group = group[is_at_risk]
        self._event = event[order[is_at_risk]]
        self._starts = np.searchsorted(self._group, np.arange(len(event_times)))
        self._event_group = np.repeat(np.arange(len(event_times)), ties)
        rank = np.arange(len(self._event_group)) - np.repeat(np.cumsum(ties) - ties, ties)
        self._tie_share = rank / ties[self._event_group]  # of the tied events, which Efron takes as gone already
        self.columns = columns[:, order[is_at_risk]]
        """Of the rows that are in a risk set, less their means, which a stratum's likelihood ignores."""
        if len(event_times):
            self.columns -= self.columns[:, :1].copy()  # so that a constant column is exactly 0
            self.columns -= self.columns.mean(axis=1, keepdims=True)

    def derivatives(self, point: Floats) -> Derivatives:
        if not len(self._starts):
            return Derivatives(0.0, np.zeros(len(point)), np.zeros((len(point), len(point))))
        linear, log_scales = self._linear(point)
        risk = np.exp(linear)
        totals = self._over_risk_sets(risk, log_scales)
        means = np.array([self._over_risk_sets(risk * column, log_scales) for column in self.columns]) / totals
        expected = self._expected_events(risk, totals, log_scales)
        return Derivatives(
            deviance=2 * float((np.log(totals) - linear[self._event == 1]).sum()),
            score=self.columns @ (self._event - expected),
            information=(self.columns * expected) @ self.columns.T - means @ means.T,
        )

    def weighted_columns(self, point: Floats) -> Floats:
        """The columns less their weighted means, times the roots of the weights: each row's expected events."""
        if not len(self._starts):
            return self.columns
        linear, log_scales = self._linear(point)
        risk = np.exp(linear)
        expected = self._expected_events(risk, self._over_risk_sets(risk, log_scales), log_scales)
        means = self.columns @ expected / expected.sum()
        weighted: Floats = (self.columns - means[:, None]) * np.sqrt(np.maximum(expected, 0))
        return weighted

    def _linear(self, point: Floats) -> tuple[Floats, Floats]:
        """The linear predictor less the logarithm of its group's scale, and those logarithms."""
        linear = point @ self.columns
        peaks = np.maximum.accumulate(np.maximum.reduceat(linear, self._starts))
        log_scales = peaks[-1] - np.floor((peaks[-1] - peaks) / _SPAN) * _SPAN
        return linear - log_scales[self._group], log_scales

    def _expected_events(self, risk: Floats, totals: Floats, log_scales: Floats) -> Floats:
        hazards = np.bincount(self._event_group, 1 / totals).astype(np.float64)
        cumulative = _running_sum(hazards[::-1], -log_scales[::-1])[::-1]
        spared = np.bincount(self._event_group, self._tie_share / totals)
        expected: Floats = risk * (cumulative[self._group] - self._event * spared[self._group])
        return expected

    def _over_risk_sets(self, values: Floats, log_scales: Floats) -> Floats:
        """For each event, the sum of the rows' `values` over its risk set."""
        at_risk = _running_sum(np.add.reduceat(values, self._starts), log_scales)
        tied = np.add.reduceat(values * self._event, self._starts)
        return at_risk[self._event_group] - self._tie_share * tied[self._event_group]


def _running_sum(values: Floats, log_scales: Floats) -> Floats:
    """Each value and each sum is in units of exp of its `log_scales`, which never fall, and seldom change."""
    sums = np.empty_like(values)
    for first, end in itertools.pairwise([0, *np.flatnonzero(np.diff(log_scales)) + 1, len(values)]):
        carried = sums[first - 1] * np.exp(log_scales[first - 1] - log_scales[first]) if first else 0.0
        sums[first:end] = carried + np.cumsum(values[first:end])
    return sums
