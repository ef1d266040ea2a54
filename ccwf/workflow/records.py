"""What workflows hand to each other and to the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from .pooling.parts import Part, PooledNumber, overall_value, weighted_mean

if TYPE_CHECKING:
    from ..tensors.model import Model

TASK_FAILED = "its task failed: "
"""How a score's `refused`, and then a round's `absent`, begin for a task that raised under `on_error: absent`."""


@dataclass(frozen=True, slots=True)
class Score:
    """The outcome of one task at one site, without its weights."""

    examples: Annotated[int, Meta(ge=0, le=2**53)] = 0
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    refused: str | None = None
    """Why a tolerant job left this site's update out."""
    scores_input: bool = False
    """Whether `metrics` describe the model that training started from, and not the trained one."""
    omitted: tuple[str, ...] = ()
    """The tensors that the update left out, and which keep their values. All sites must leave out the same."""
    counted: bool = True
    """False if the task gave no number of examples, and so counts as 1."""
    rounded_up_by: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """What was added to a script's fractional count to make it `examples`. Its weight is the count that it gave."""
    pooled: dict[str, Part] = field(default_factory=dict)
    """What the overall value needs of each metric that is a `Sum`, `Mean` or `AUC`. `metrics` has the site's own."""


@dataclass(frozen=True, slots=True)
class Update:
    """The outcome of training at one site: the trained model and its score.

    If the site had no examples, or the update was refused, `model` is the model that training started from.
    """

    model: Model
    score: Score


@dataclass(frozen=True, slots=True, kw_only=True)
class Total:
    """The scores of one task over all sites, with no site's own figures. A secure job records nothing else."""

    examples: Annotated[int, Meta(ge=0)] = 0
    """0 also if the total is withheld, since too few sites had any."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The overall value of each metric that enough sites report. NaN if it has none, or is `withheld`."""
    sites: Annotated[int, Meta(ge=0)] = 0
    """How many had examples."""
    not_finite: dict[str, int] = field(default_factory=dict)
    """For each metric that some sites had no finite value of: how many."""
    withheld: tuple[str, ...] = ()
    """The metrics that a site had no value of, or too few had. Their totals would show single sites' figures."""
    scores_input: bool = False
    """Whether `metrics` describe the model that training started from, at all sites."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Round:
    """A round's entry in result.json. `scores` describe the model that the round produced."""

    contributors: dict[str, Score] = field(default_factory=dict)
    scores: dict[str, Score] = field(default_factory=dict)
    aggregator: str | None = None
    absent: dict[str, str] = field(default_factory=dict)
    """The sites that had no part in the round's model, each with the reason."""
    best: str | None = None
    """The metric by which this round's model is the best so far, if it is."""
    best_mode: Literal["max", "min"] | None = None
    """Whether that metric is better when it is higher or lower."""
    best_value: float | None = None
    """The value by which it was chosen, if that is not the one in `metrics`."""
    previous: Round | None = None
    """The `scores` and `best` of the round before, if they come from the metrics of this round's training."""
    training_total: Total | None = None
    """What a secure job has in place of `contributors`."""
    score_total: Total | None = None
    """What a secure job has in place of `scores`."""
    alone: dict[str, tuple[int, str | None]] = field(default_factory=dict)
    """Where each site trains alone: the round of the model that stands for it, and the metric that chose that."""

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric of `scores` over the sites that reported a finite value. With none, NaN.

        A plain number is averaged by examples, and a `Sum`, `Mean` or `AUC` is pooled. With a `score_total`, they are
        its metrics. It is empty where several sites train alone.
        """
        if self._is_of_several_models:
            return {}
        if self.score_total:
            return dict(self.score_total.metrics)
        weighted: dict[str, list[tuple[float, float]]] = {}
        pooled: dict[str, list[PooledNumber]] = {}
        for score in self.scores.values():
            if score.examples > 0:
                for name, value in score.metrics.items():
                    weighted.setdefault(name, []).append((score.examples - score.rounded_up_by, value))
                    if name in score.pooled:
                        pooled.setdefault(name, []).append(PooledNumber(value, score.pooled[name]))
        return {
            name: overall_value(pooled[name]) if name in pooled else weighted_mean(pairs)
            for name, pairs in weighted.items()
        }

    @property
    def _is_of_several_models(self) -> bool:
        """Whether each site's scores are of another model. They then have no overall value.

        One would mislead: an AUC pooled over such models gains from each one's knowing its own site.
        """
        return len(self.alone) > 1

    def _has_metric(self, name: str) -> bool:
        """Whether `metrics` has that name. This can be asked before an AUC is pooled."""
        if self.score_total:
            return name in self.score_total.metrics
        return any(score.examples > 0 and name in score.metrics for score in self.scores.values())

    def _score_sets(self) -> list[dict[str, Score]]:
        """Each set of the sites' scores that has overall values."""
        return [self.contributors, self.scores, *(self.previous._score_sets() if self.previous else ())]

    def _with_score_sets(self, sets: Sequence[dict[str, Score]]) -> Round:
        """This record with `sets` in the places of `_score_sets`."""
        previous = self.previous and self.previous._with_score_sets(sets[2:])
        return replace(self, contributors=sets[0], scores=sets[1], previous=previous)


@dataclass(frozen=True, slots=True)
class Evaluations:
    """An evaluation's entry in result.json."""

    scores: dict[str, dict[str, Score]] = field(default_factory=dict)
    """By evaluator, and then by the name of the model."""
    absent: dict[str, str] = field(default_factory=dict)
    """The models that could not be scored, each with the reason."""
    totals: dict[str, Total] = field(default_factory=dict)
    """What a secure job has in place of `scores`, by the name of the model."""

    def by_model(self) -> dict[str, dict[str, Score]]:
        """The same scores by the name of the model, and then by evaluator."""
        columns: dict[str, dict[str, Score]] = {}
        for site, row in self.scores.items():
            for model, score in row.items():
                columns.setdefault(model, {})[site] = score
        return columns

    def _score_sets(self) -> list[dict[str, Score]]:
        """Each set of the sites' scores that has overall values."""
        return list(self.by_model().values())

    def _with_score_sets(self, sets: Sequence[dict[str, Score]]) -> Evaluations:
        """This record with `sets` in the places of `_score_sets`."""
        by_model = dict(zip(self.by_model(), sets, strict=True))
        rows = {site: {model: by_model[model][site] for model in row} for site, row in self.scores.items()}
        return replace(self, scores=rows)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The values that were passed to the last `commit`, from which a workflow goes on after a recovery."""

    round: int
    model: Model | None
    state: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class StatusReport:
    """What a site's daemon says of its job. A report that differs from the one before is progress."""

    timestamp: float = 0.0
    action: str = ""
    last_round: int | None = None
    progress: int = 0
    all_done: bool = False
    error: str | None = None
