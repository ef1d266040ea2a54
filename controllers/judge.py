"""Ranking a training workflow's rounds: which is `best`, and when `patience` is spent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import ccwf

if TYPE_CHECKING:
    from .training import Training


@dataclass(frozen=True)
class Standing:
    """The best score so far, the sites that gave it, and the rounds that have passed since."""

    value: float | None = None
    sites: tuple[str, ...] = ()
    stale: int = 0

    def after(self, record: ccwf.Round, metric: str, mode: str) -> Standing:
        """The standing once `record` is in. Its `stale` is 0 exactly if that round is the new best."""
        if metric not in record.metrics:
            reported = sorted({name for score in record.scores.values() for name in score.metrics})
            if self == Standing() or (reported and metric not in reported):
                raise ccwf.Error(_unreported(metric, reported))
        value = record.metrics.get(metric, math.nan)
        sites = tuple(site for site, score in record.scores.items() if score.examples and metric in score.metrics)
        better = self.value is None or (value > self.value if mode == "max" else value < self.value)
        if math.isfinite(value) and better and set(self.sites) <= set(sites):
            return Standing(value, sites)
        return replace(self, stale=self.stale + 1)


def _unreported(metric: str, reported: list[str]) -> str:
    if metric in reported:
        return f"no site has any examples to score the key_metric {metric!r} with"
    return f"no site reports the key_metric {metric!r}; evaluate returned {', '.join(reported) or 'no metrics'}"


class Judge:
    """`state` is plain, so that it can be committed, and sent to whoever closes the next round."""

    def __init__(self, settings: Training, state: Mapping[str, Any] | None) -> None:
        self._settings, self._standing = settings, Standing(**state or {})

    @property
    def state(self) -> dict[str, Any]:
        return asdict(self._standing)

    def rank(self, round: int, record: ccwf.Round, from_global: Iterable[str]) -> ccwf.Round:
        """With no scores, the metrics of those who trained `from_global` may score the round before."""
        if record.scores:
            return self._rank(record)
        scores = {site: score for site in from_global if (score := record.contributors[site]).scores_input}
        standing, ranked = self._standing, self._rank(ccwf.Round(scores=scores))
        if round == self._settings.start_round:  # the initial model is no round's, but a wrong key_metric has shown
            self._standing = standing
            return record
        return replace(record, previous=ranked) if scores else record

    def is_final(self, round: int) -> bool:
        settings = self._settings
        return round + 1 == settings.start_round + settings.num_rounds or self._standing.stale == settings.patience

    def _rank(self, record: ccwf.Round) -> ccwf.Round:
        metric, settings = self._settings.key_metric, self._settings
        if not metric or (metric not in record.metrics and not settings.require_key_metric):
            return record
        self._standing = self._standing.after(record, metric, settings.key_metric_mode)
        return replace(record, best=None if self._standing.stale else metric)
