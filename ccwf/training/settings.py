"""The arguments that the training workflows share, and their checks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from ..workflow.records import Score
from ..workflow.server_controller import ServerSideController
from .direction import lower_is_better


class Training(ServerSideController):
    """The arguments of every training workflow: how its rounds are scored and ranked, and when it stops early.

    Subclass it in place of `ServerSideController`, and name a subclass of `TrainingClient` in `client`.
    """

    evaluate_rounds: bool = True
    """Whether each round's model is given to `evaluate`, if the job has one."""
    key_metric: str | None = None
    key_metric_mode: Literal["max", "min"] | None = None
    patience: int | None = None
    stop_at: float | None = None
    """The value of key_metric that is good enough to stop at."""
    require_key_metric: bool = True
    score_weights: dict[str, Annotated[float, Meta(ge=0)]] | None = None
    """What each site's weight is multiplied by when rounds are ranked."""
    weigh_scores_by_examples: bool = True

    site_arguments: ClassVar[tuple[str, ...]] = ("score_weights",)

    def _direction(self) -> Literal["max", "min"]:
        """Whether a higher or a lower key_metric is better: `key_metric_mode`, or else a guess from its name."""
        return self.key_metric_mode or ("min" if lower_is_better(self.key_metric or "") else "max")

    def check(self) -> Iterable[tuple[str, str]]:
        if self.patience is not None and self.patience < 1:
            yield "patience", f"patience must be at least 1, not {self.patience}."
        for argument in ("patience", "stop_at"):
            if getattr(self, argument) is not None and not self.key_metric:
                yield argument, f"{argument} needs a key_metric to watch."
        if self.starting_client_policy == "EMPTY" and not self.starting_client:
            yield "starting_client_policy", "training needs a starting client, so the policy cannot be EMPTY."

    def _unfit_for_secure(self) -> Iterable[tuple[str, str]]:
        if self.score_weights:
            yield "score_weights", "score_weights, since small weights for the other sites would show one site's score"
        if not self.weigh_scores_by_examples:
            why = "since two means of the sites' scores, weighted in different ways, would narrow each one down"
            yield "weigh_scores_by_examples", f"weigh_scores_by_examples: false, {why}. Set it to true"

    def _has_weight(self, contributors: Mapping[str, Score]) -> bool:
        """Whether any of a round's updates counts in its model."""
        return any(score.examples for score in contributors.values())

    def foresee(self) -> Iterable[tuple[str, str]]:
        if self.key_metric and self.key_metric_mode == "max" and lower_is_better(self.key_metric):
            yield "key_metric_mode", f"{self.key_metric!r} sounds like a loss, and its highest value will be best."

    def needs(self) -> set[str]:
        return {"model", "train", "score"} if self.key_metric else {"model", "train"}
