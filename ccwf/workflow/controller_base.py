"""What both halves of a workflow can do with a round's updates: combine them, and commit the result."""

from __future__ import annotations

import random
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .context import derive_seed
from .records import Checkpoint, Evaluations, Round, Score, Update

if TYPE_CHECKING:
    from ..runtime.view_session import ViewSession
    from ..tensors.model import Model
    from .strategy import Strategy


class ControllerBase:
    sites: tuple[str, ...]
    """The participants that are live, in the job's order. When that changes, `run` and `sub_flow` are called anew."""
    starting_site: str | None
    rounds: range
    """The rounds that are not committed yet."""
    checkpoint: Checkpoint | None

    _session: ViewSession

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
        """The new model, the round's `contributors`, and the strategy's `state` to pass on and to commit.

        By default that model is the average by examples. A strategy and `clip_norm` need the round's first `model`.
        """
        return await self._session.aggregate(updates, model, strategy, state, clip_norm, site_weights)

    async def commit(
        self,
        round: int,
        model: Model | Mapping[str, Any] | None,
        record: Round | Evaluations | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        final: bool = False,
    ) -> None:
        """Make `round` the point to recover from and its model the job's `last`. Each round is committed once.

        A `final` commit ends the workflow: it is cancelled everywhere, and here it goes no further.
        """
        await self._session.commit(round, model, record or Round(), state or {}, final)

    def warn(self, message: str, site: str | None = None) -> None:
        """Add to the job's `warnings`. The same message about the same site is listed once for a workflow."""
        self._session.warn(message, site)

    def random(self, *labels: str | int) -> random.Random:
        """A generator that follows the job's seed, and is the same everywhere for the same labels."""
        return random.Random(derive_seed(self._session.seed, self._session.plan.name, *labels))


async def enter(member: ControllerBase, session: ViewSession) -> None:
    view = session.view
    member._session, member.sites, member.rounds = session, view.live, session.rounds
    member.starting_site = session.plan.starter_among(view.live)
    member.checkpoint = None
    # Sites leave the server's checkpoint where it is, and the server may read no other.
    if view.checkpoint and session.plan.on_server == (session.site not in view.members):
        member.checkpoint, _ = await session.checkpoints.fetch_own(view.checkpoint)
