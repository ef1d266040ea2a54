"""The Kaplan-Meier estimate from each interval's counts, and the log-rank test from the sums of the sites' terms."""

from statistics import NormalDist
from typing import Any

import numpy as np

from .steps import Array

_Z = NormalDist().inv_cdf(0.975)


def curve(times: list[float], at_risk: Array, exposed: Array, events: Array) -> dict[str, list[Any]]:
    """The estimate with its 95% band: Greenwood's variance, on the scale of log(-log). It ends with its last row."""
    length = np.count_nonzero(at_risk)
    at_risk, exposed, events = at_risk[:length], exposed[:length], events[:length]
    survival = np.cumprod(1 - events / exposed)
    low, high = survival.copy(), survival.copy()
    inner = (survival > 0) & (survival < 1)
    variance = np.cumsum(events[inner] / exposed[inner] / (exposed - events)[inner])
    spread = np.exp(_Z * np.sqrt(variance) / -np.log(survival[inner]))
    low[inner], high[inner] = survival[inner] ** spread, survival[inner] ** (1 / spread)
    columns = {"at_risk": at_risk, "exposed": exposed, "events": events, "survival": survival, "low": low, "high": high}
    return {"time": times[:length], **{name: column.tolist() for name, column in columns.items()}}


def log_rank(terms: Array) -> dict[str, Any] | None:
    """Tests whether the groups have one hazard, from the sum of `site_rows.log_rank_terms`. None if nothing tells."""
    from scipy.special import chdtrc  # Here, since SciPy is slow to import.

    # The groups' excess events add up to 0, so some directions have no variance. Those are left out.
    variances, directions = np.linalg.eigh(terms[1:])
    is_kept = variances > 1e-9 * max(variances[-1], 1)
    degrees = int(is_kept.sum())
    if not degrees:
        return None
    statistic = float(((terms[0] @ directions[:, is_kept]) ** 2 / variances[is_kept]).sum())
    return {"statistic": statistic, "df": degrees, "p": float(chdtrc(degrees, statistic))}
