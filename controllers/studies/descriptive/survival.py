"""The Kaplan-Meier estimate and the log-rank test, from each interval's numbers at risk and events."""

from statistics import NormalDist
from typing import Any

import numpy as np

from .steps import Array

_Z = NormalDist().inv_cdf(0.975)


def curve(times: list[float], at_risk: Array, events: Array) -> dict[str, list[Any]]:
    """The estimate with its 95% band: Greenwood's variance, on the scale of log(-log). It ends with its last row."""
    length = np.count_nonzero(at_risk)
    at_risk, events = at_risk[:length], events[:length]
    survival = np.cumprod(1 - events / at_risk)
    low, high = survival.copy(), survival.copy()
    inner = (survival > 0) & (survival < 1)
    variance = np.cumsum(events[inner] / at_risk[inner] / (at_risk - events)[inner])
    spread = np.exp(_Z * np.sqrt(variance) / -np.log(survival[inner]))
    low[inner], high[inner] = survival[inner] ** spread, survival[inner] ** (1 / spread)
    columns = {"at_risk": at_risk, "events": events, "survival": survival, "low": low, "high": high}
    return {"time": times[:length], **{name: column.tolist() for name, column in columns.items()}}


def log_rank(at_risk: Array, events: Array) -> dict[str, Any] | None:
    """Tests whether the groups, one in each line, have the same hazard. None if no event tells them apart."""
    from scipy.special import chdtrc  # Here, since SciPy is slow to import.

    is_telling = at_risk.sum(axis=0) > 1
    at_risk, events = at_risk[:, is_telling], events[:, is_telling]
    everyone, all_events = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / everyone
    excess = (events - shares * all_events).sum(axis=1)[:-1]
    weighted = shares * (all_events * ((everyone - all_events) / (everyone - 1)))
    covariance = (np.diag(weighted.sum(axis=1)) - weighted @ shares.T)[:-1, :-1]
    degrees = int(np.linalg.matrix_rank(covariance, tol=1e-9))
    if not degrees:
        return None
    statistic = float(excess @ np.linalg.pinv(covariance) @ excess)
    return {"statistic": statistic, "df": degrees, "p": float(chdtrc(degrees, statistic))}
