"""Ranking the rounds of a secure job, of which only totals are known."""

from __future__ import annotations

import math
from dataclasses import replace

from ..errors import Error
from ..workflow.records import Round, Score, Total
from .ranking import Ranking

ALL_SITES = "all sites"  # which is no site's name


class TotalRanking(Ranking):
    """The ranking of records that hold totals. Each counts as the score of one site, so the rules are the same."""

    _FINITE_AT = "every site"

    def rank(self, round: int, record: Round, *, sampled: bool = False, contributors_known: bool = True) -> Round:
        training = record.training_total or Total()
        ranked_by = record.score_total or (training if training.scores_input else Total())
        self._require_key_metric(ranked_by)
        score = {ALL_SITES: Score(ranked_by.examples, self._metrics_of(ranked_by), scores_input=True)}
        contributors = score if ranked_by is training else {ALL_SITES: Score(training.examples)}
        as_one_site = Round(contributors=contributors, scores=score if record.score_total else {})
        ranked = super().rank(round, as_one_site, contributors_known=contributors_known)
        previous = ranked.previous and replace(ranked.previous, scores={}, score_total=training)
        return replace(record, best=ranked.best, best_mode=ranked.best_mode, previous=previous)

    def _metrics_of(self, total: Total) -> dict[str, float]:
        """The key_metric alone. Once it has been reported, a total that lacks it counts as NaN."""
        if self._metric not in total.metrics and not self._standing.reported:
            return {}
        return {self._metric: total.metrics.get(self._metric, math.nan)}

    def _require_key_metric(self, total: Total) -> None:
        """Fail if the key_metric is withheld before any round is best. Later, such a round just cannot be best.

        A value that is not finite fails nothing, since a better model may have one, as with a precision.
        """
        if not self._metric or not self._settings.require_key_metric or self._standing.sites or not total.sites:
            return
        if not total.examples:
            why = "too few sites have examples to score with"
        elif self._metric not in total.metrics:
            why = f"too few sites report it, or none. The totals have {', '.join(total.metrics) or 'no metrics'}"
        elif self._metric in total.withheld and self._metric not in total.not_finite:
            why = "some sites have no value of it, and the total would show a site's figures"
        else:
            return
        raise Error(f"this secure job has no total of the key_metric {self._metric!r}: {why}")
