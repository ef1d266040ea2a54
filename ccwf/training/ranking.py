"""Ranking a training workflow's rounds: which is `best`, and when to stop early."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from ..errors import Error
from ..workflow.records import Round, Score
from .settings import Training

SEARCH_ROUNDS = 10  # rounds after which a key_metric that nobody has reported is an error, even if sites were absent


class Warn(Protocol):
    """A controller's `warn` method."""

    def __call__(self, message: str, site: str | None = None) -> None: ...


class Vote(NamedTuple):
    """One site's finite value of the key_metric, and its weight in the mean."""

    value: float
    weight: float
    """0 if the site has scored the round, and has no case for a `Mean`."""
    own: float | None = None
    """Where every `value` is the pooled AUC: the site's own AUC, which is NaN if it has one class."""


@dataclass
class Standing:
    """What the ranking carries from round to round. It is committed, so its fields are a stored format."""

    value: float | None = None
    """The best round's mean, or None while no round is best."""
    sites: tuple[str, ...] = ()
    """The sites that scored the best round. `values` and `weights` are in their order."""
    values: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()
    own: tuple[float, ...] = ()
    """For a pooled AUC, each site's own."""
    stale: int = 0
    """The rounds since the best one that count towards `patience`."""
    reached: bool = False
    """Whether the best round is as good as `stop_at`."""
    ranked: int = -1
    """The last round that has been compared with the best."""
    reported: bool = False
    """Whether any site has reported the key_metric, finite or not."""
    searched: int = 0
    """The rounds that were scored without the key_metric, before it was reported."""
    untrained: bool = False
    """True until a round has had an update with any weight."""

    def votes(self) -> dict[str, Vote]:
        """The best round's votes, by site."""
        if self.value is not None and not self.values:  # a checkpoint of release 0.1.0 holds only the mean
            return dict.fromkeys(self.sites, Vote(self.value, 1))
        own = self.own or [None] * len(self.sites)
        return dict(zip(self.sites, map(Vote, self.values, self.weights, own), strict=True))


class Ranking:
    """The comparison of each round with the best so far, by the key_metric.

    Its `state` holds plain values, so that it can be committed and sent to the next round's leader.
    """

    _FINITE_AT = "a site with any weight"  # where the key_metric has to be finite, for a round to be ranked

    def __init__(self, settings: Training, state: Mapping[str, Any] | None, warn: Warn) -> None:
        self._settings = settings
        self._warn = warn
        self._metric = settings.key_metric or ""
        self._sign = -1 if settings._direction() == "min" else 1
        self._standing = Standing(**state) if state else Standing(untrained=True)

    @property
    def state(self) -> dict[str, Any]:
        return dict(vars(self._standing))

    def rank(self, round: int, record: Round, *, sampled: bool = False, contributors_known: bool = True) -> Round:
        """Return `record`, marked as best if it is.

        If it has no scores, the metrics of training may score the round before. In a `sampled` round, only some of the
        sites were asked to train. Without `contributors_known`, the round is taken to have trained its model.
        """
        trained = not contributors_known or self._settings._has_weight(record.contributors)
        if not trained:
            self._warn("a round had no update with any weight, so its model stayed as it was")
        else:
            self._standing.untrained = False
        heard_all = not sampled and not record.absent
        if record.scores and trained:
            record = self._rank(round, record, heard_all)
        elif not record.scores:
            record = self._rank_previous(round, record, record.contributors, heard_all)
        if self.is_final(round):
            self._conclude(record)
        return record

    def is_final(self, round: int) -> bool:
        """Whether the workflow ends with `round`, because it is the last, `patience` is spent or `stop_at` reached."""
        settings = self._settings
        # A resume can lower `patience` to less than the rounds that count towards it already.
        stops_early = self._standing.reached or self._standing.stale >= (settings.patience or math.inf)
        return stops_early or round + 1 == settings.start_round + settings.num_rounds

    def _rank_previous(self, round: int, record: Round, trainers: dict[str, Score], heard_all: bool) -> Round:
        """Rank the last round's model by the metrics that this round's `trainers` reported for it."""
        scores = {site: score for site, score in trainers.items() if score.scores_input}
        if len(scores) == 1:  # as in `cyclic`, where the others, with whom it has been pooled, scored other models
            scores = {site: _on_its_own(score) for site, score in scores.items()}
        if not scores and any(score.examples for score in trainers.values()):
            self._note_unreported([], heard_all)
        if round == self._settings.start_round:  # the initial model is not ranked, but a wrong key_metric can fail now
            self._reported_values(scores, heard_all)
            return record
        if not scores or round - 1 <= self._standing.ranked:
            return record
        return replace(record, previous=self._rank(round - 1, Round(scores=scores), heard_all))

    def _rank(self, round: int, record: Round, heard_all: bool) -> Round:
        """Compare the scores in `record` with those of the best round, and update the standing."""
        standing = self._standing
        standing.ranked = round
        reported = self._reported_values(record.scores, heard_all)
        votes = {site: vote for site, vote in reported.items() if math.isfinite(vote.value)}
        if not any(vote.weight for vote in votes.values()):
            votes = {}
        best = standing.votes()
        lost = [vote.value for site, vote in reported.items() if site in best and site not in votes]
        worst_value = -self._sign * math.inf
        if lost and (not votes or worst_value in lost):  # the model has broken at a site where the best model worked
            standing.stale += 1
            return record
        if not votes:
            return record
        shared = not votes.keys().isdisjoint(best)
        if best and not shared:
            self._warn(
                f"some rounds have no scoring site in common with the best one. They are compared by their mean "
                f"{self._metric!r} over other sites, and do not count towards patience"
            )
        if best and self._sign * _gain(votes, best) <= 0:
            if shared:
                standing.stale += 1
            return record
        standing.value = _mean(votes.values())
        standing.sites = tuple(votes)
        standing.values = tuple(vote.value for vote in votes.values())
        standing.weights = tuple(vote.weight for vote in votes.values())
        standing.own = tuple(vote.own for vote in votes.values() if vote.own is not None)
        standing.stale = 0
        is_sum = self._kind(record.scores) == "sum"
        value = sum(vote.value * vote.weight for vote in votes.values()) if is_sum else standing.value
        stop_at = self._settings.stop_at
        standing.reached = stop_at is not None and self._sign * value >= self._sign * stop_at
        own_value = None if self._ranks_by_overall_value else value
        return replace(record, best=self._metric, best_mode=self._settings._direction(), best_value=own_value)

    @property
    def _ranks_by_overall_value(self) -> bool:
        """Whether rounds are ranked by the value in their `metrics`, and not with weights of the job's own."""
        return self._settings.weigh_scores_by_examples and not self._settings.score_weights

    def _kind(self, scores: Mapping[str, Score]) -> str | None:
        """How the key_metric is pooled: as a "sum", a "mean" or an "auc". None for a plain number."""
        parts = (score.pooled.get(self._metric) for score in scores.values() if score.examples)
        return next((part.kind for part in parts if part), None)

    def _reported_values(self, scores: Mapping[str, Score], heard_all: bool) -> dict[str, Vote]:
        """The key_metric at each site that has any weight, finite or not."""
        if not self._metric:
            return {}
        scored = {site: score for site, score in scores.items() if score.examples}
        lacking = [site for site, score in scored.items() if self._metric not in score.metrics]
        if len(lacking) < len(scored):
            self._standing.reported = True
        elif scored:
            self._note_unreported(sorted({name for score in scored.values() for name in score.metrics}), heard_all)
        if self._standing.reported:
            for site in lacking:
                self._warn(
                    f"it did not report the key_metric {self._metric!r}, so the other sites' scores decide", site
                )
        return self._votes({site: score for site, score in scored.items() if self._metric in score.metrics})

    def _votes(self, scores: Mapping[str, Score]) -> dict[str, Vote]:
        """The vote of each site that has any weight. Their weighted mean ranks the round."""
        settings = self._settings
        pooled_auc = None
        if self._ranks_by_overall_value and self._kind(scores) == "auc":
            pooled_auc = Round(scores=dict(scores)).metrics[self._metric]
        votes = {}
        for site, score in scores.items():
            value = score.metrics[self._metric]
            part = score.pooled.get(self._metric)
            count = part.count if part else score.examples - score.rounded_up_by
            weight = (settings.score_weights or {}).get(site, 1) * (count if settings.weigh_scores_by_examples else 1)
            if part and part.kind == "mean" and not count and self._ranks_by_overall_value:
                votes[site] = Vote(0.0, 0.0)  # the site is not absent, so the overall values can still be compared
            if not weight or not count:
                continue
            if part is None or pooled_auc is None:
                votes[site] = Vote(value, weight)
            elif not math.isnan(pooled_auc):  # which tells of a frozen site or a single class, and not of the model
                votes[site] = Vote(pooled_auc, weight, own=value)
        return votes

    def _note_unreported(self, others: list[str], heard_all: bool) -> None:
        """Count a round that was scored without the key_metric. If no site has ever reported it, assume a typo."""
        standing = self._standing
        if not self._metric or not self._settings.require_key_metric or standing.reported or standing.sites:
            return
        standing.searched += 1
        if heard_all or standing.searched >= SEARCH_ROUNDS:
            found = ", ".join(others) or "no metrics"
            raise Error(f"no site reports the key_metric {self._metric!r}; evaluate returned {found}")

    def _conclude(self, last: Round) -> None:
        """After the final round, fail if nothing was ever trained, and say why if there is no best model."""
        standing = self._standing
        if standing.untrained and not last.contributors:
            raise Error("no round had an update with any weight before it closed. Raise learn_task_timeout")
        if standing.untrained:
            raise Error("no site had any examples to train on, or any weight, in any round")
        if not self._metric or standing.sites:
            return
        if not standing.reported:
            reason = f"no site with examples reported the key_metric {self._metric!r}"
        elif standing.ranked < 0:
            reason = "without `evaluate`, a model is scored by the next round's training, and there was none"
        else:
            reason = f"no trained model had a finite {self._metric!r} at {self._FINITE_AT}"
        self._warn(f"there is no best model: {reason}")


def _on_its_own(score: Score) -> Score:
    """The score with the site's own value of each pooled AUC as the overall one."""
    aucs = {name: part for name, part in score.pooled.items() if part.overall is not None}
    own = {name: replace(part, overall=score.metrics[name]) for name, part in aucs.items()}
    return replace(score, pooled=score.pooled | own)


def _gain(new: Mapping[str, Vote], old: Mapping[str, Vote]) -> float:
    """How much higher the `new` round scored than the `old` one.

    Some sites' data is harder than others'. So if the two rounds were scored by different sets of sites, only the
    sites that scored both are compared. A pooled AUC cannot be taken apart, so their own AUCs stand in for it then.
    """
    both = [site for site in new if site in old and new[site].weight and old[site].weight]
    changes = [Vote(_own(new[site]) - _own(old[site]), new[site].weight) for site in both]
    changes = [change for change in changes if not math.isnan(change.value)]
    if new.keys() == old.keys() or not changes:
        return _mean(new.values()) - _mean(old.values())
    return _mean(changes)


def _own(vote: Vote) -> float:
    return vote.value if vote.own is None else vote.own


def _mean(votes: Collection[Vote]) -> float:
    values = [vote.value for vote in votes if vote.weight]
    # The weights are scaled down, so that no product overflows. A power of two does that without rounding, so whole
    # numbers with the same sum have the same mean.
    scaled_total, exponent = math.frexp(math.fsum(vote.weight for vote in votes))
    mean = math.fsum(vote.value * math.ldexp(vote.weight, -exponent) for vote in votes) / scaled_total
    return min(max(mean, min(values)), max(values))  # so that rounding cannot break a tie of equal values
