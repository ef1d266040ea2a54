"""The arguments that `swarm` and `fedavg` share, and their checks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

import ccwf

from .strategies import make_strategy, needs_each_update


class Aggregating(ccwf.Training):
    """The further arguments of a training workflow that averages its sites' updates."""

    strategy: str | dict[str, Any] = "fedavg"
    clip_norm: Annotated[float, Meta(gt=0)] | None = None
    site_weights: dict[str, Annotated[float, Meta(ge=0)]] | None = None
    """What each site's examples are multiplied by."""

    site_arguments: ClassVar[tuple[str, ...]] = ("score_weights", "site_weights")

    def check(self) -> Iterable[tuple[str, str]]:
        yield from super().check()
        try:
            make_strategy(self.strategy)
        except ccwf.ConfigError as error:
            yield from (("strategy", fault) for fault in error.faults)

    def _unfit_for_secure(self) -> Iterable[tuple[str, str]]:
        yield from super()._unfit_for_secure()
        if self.site_weights:
            yield "site_weights", "site_weights, since small weights for the other sites would show one site's update"
        if needs_each_update(self.strategy):
            use = self.strategy if isinstance(self.strategy, str) else self.strategy["use"]
            why = "since its `reduce` needs each site's update, and masks leave only their sum"
            yield "strategy", f"the strategy {use}, {why}. clip_norm also limits what one site can do"

    def _has_weight(self, contributors: Mapping[str, ccwf.Score]) -> bool:
        factors = self.site_weights or {}
        return any(score.examples * factors.get(site, 1) for site, score in contributors.items())

    def foresee(self) -> Iterable[tuple[str, str]]:
        yield from super().foresee()
        for site, factor in (self.site_weights or {}).items():
            if not factor:
                yield "site_weights", f"site_weights gives the updates of {site} no weight."
