"""What both halves of a workflow can do with a round's updates: combine them, and commit the result."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .records import Checkpoint, Evaluations, Round, Score, Update

if TYPE_CHECKING:
    from ..tensors.model import Model
    from .strategy import Strategy


class AggregationRequest(NamedTuple):
    """The arguments of `ControllerBase.aggregate`, on their way to the engine."""

    updates: Mapping[str, Update]
    model: Model | None
    strategy: Strategy | None
    state: Model | None
    clip_norm: float | None
    site_weights: Mapping[str, float]
    bits: int | None = None


class CommitRequest(NamedTuple):
    """The arguments of `ControllerBase.commit`, on their way to the engine."""

    round: int
    model: Model | Mapping[str, Any] | None
    record: Round | Evaluations
    state: Mapping[str, Any]
    final: bool
    output: Any = None


class Engine(Protocol):
    """The services that the engine gives to either half of a workflow. `ViewSession` in `runtime/` provides them."""

    async def aggregate(self, request: AggregationRequest) -> tuple[Model, dict[str, Score], Model | None]: ...
    async def pool(self, scores: Mapping[str, Score]) -> dict[str, Score]: ...
    async def commit(self, request: CommitRequest) -> None: ...
    def warn(self, message: str, site: str | None) -> None: ...
    def seed_for(self, *labels: str | int) -> int: ...


class ControllerBase:
    """The attributes and methods that a `ClientSideController` at a site and a `Grid` at the server both have.

    The engine sets the attributes before each call of `run` or `sub_flow`.
    """

    sites: tuple[str, ...]
    """The participants that are live, in the job's order. When that changes, `run` and `sub_flow` are called anew."""
    starting_site: str | None
    checkpoint: Checkpoint | None
    """The last commit, if this call of `run` or `sub_flow` follows a recovery."""

    _engine: Engine
    _has_read_rounds = False  # in this call of `run`. Until then it is ahead of its loop

    @property
    def rounds(self) -> range:
        """The rounds that are not committed yet."""
        self._has_read_rounds = True
        return self._open_rounds

    @rounds.setter
    def rounds(self, rounds: range) -> None:
        self._open_rounds = rounds
        self._has_read_rounds = False

    async def aggregate(
        self,
        updates: Mapping[str, Update],
        model: Model | None = None,
        *,
        strategy: Strategy | None = None,
        state: Model | None = None,
        clip_norm: float | None = None,
        site_weights: Mapping[str, float] | None = None,
    ) -> tuple[Model, dict[str, Score], Model | None]:
        """Combine a round's updates. Returns the new model, the round's `contributors`, and the strategy's `state`.

        By default the new model is the average by examples. A strategy and `clip_norm` need `model`, which the round
        started from. Commit the returned state, and pass it to the next round's call.
        """
        request = AggregationRequest(
            updates=updates,
            model=model,
            strategy=strategy,
            state=state,
            clip_norm=clip_norm,
            site_weights=site_weights or {},
        )
        return await self._engine.aggregate(request)

    async def pool(self, scores: Mapping[str, Score]) -> dict[str, Score]:
        """Return the sites' scores of one model, so that `Round.metrics` knows their AUCs.

        An AUC's histograms stay at their site, so this has the sites pool it. `commit` does that by itself:
        call this only to know an AUC beforehand. A score cannot be pooled again with a different set of scores.
        """
        return await self._engine.pool(scores)

    async def commit(
        self,
        round: int,
        model: Model | Mapping[str, Any] | None,
        record: Round | Evaluations | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        final: bool = False,
        output: Any = None,
    ) -> None:
        """Make `round` the point to recover from and its model the job's `last`. Each round is committed once.

        An `output` of plain values and arrays becomes the workflow's, in place of any that it has committed before.
        A `final` commit ends the workflow: `run` is cancelled at every site, and this call does not return.
        """
        request = CommitRequest(
            round=round, model=model, record=record or Round(), state=state or {}, final=final, output=output
        )
        await self._engine.commit(request)

    def warn(self, message: str, site: str | None = None) -> None:
        """Add to the job's `warnings`. The same message about the same site is listed once for a workflow."""
        self._engine.warn(message, site)

    def random(self, *labels: str | int) -> random.Random:
        """A generator that follows the job's seed, and is the same everywhere for the same labels."""
        return random.Random(self._engine.seed_for(*labels))
