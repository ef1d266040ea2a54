"""What all shared rounds have in common: owners offer their reduced pieces, all sites gather them, and compare."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from ...errors import Error, ProtocolError, listing
from ...tensors.average import Offload, RefusedUpdate
from ...tensors.layout import Range
from ...tensors.model import Model, model_of, source_of
from ...tensors.packed import Packed, Source
from ...workflow.controller_base import AggregationRequest
from ...workflow.records import Update
from ..activity import ActivityTracker
from ..aggregation import Aggregated, Omission
from ..messenger import Messenger
from ..strategy_rule import StrategyRule
from .agreed_models import AgreedModels, model_digest
from .one_process import needs_no_sharing

T = TypeVar("T")

# A workflow's own topics are reprs of tuples, so these never clash with them. The record of what left shows them.
UPDATE = "update's description"
ORDER = "order to average"
SHARD = "shard of an update"
PIECE = "piece of the average"
REPORT = "report on the average"


class RoundServices(NamedTuple):
    """What a shared round uses of its site's session."""

    messenger: Messenger
    tracker: ActivityTracker
    agreed: AgreedModels
    tolerant: bool
    model_bytes: int
    """The size of the workflow's starting model, which is the same at all sites."""
    load: Callable[[Model], Awaitable[Packed]]
    offload: Offload
    warn: Callable[[str, str | None], None]

    async def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """As `offload`, and marked as this site's own work."""
        with self.tracker.computing():
            return await self.offload(function, *arguments)

    async def take(self, topic: str, sender: str) -> Any:
        with self.tracker.doing("wait", f"waiting for {sender} on the {topic}"):
            return (await self.messenger.take(topic, sender))[1]


class PiecePlacer(Protocol):
    """The maker of a round's new model at one site, which is given each reduced piece."""

    async def place(self, piece: Range, reduced: Source, offload: Offload, *, is_own: bool) -> None: ...


class SharedRound(ABC):
    """One site's part in one call of `aggregate_in_shards`. The first of the `owners` is the leader.

    A subclass says in what form the updates reach the owners. All sites run it at the same time.
    """

    def __init__(
        self, request: AggregationRequest, owners: Sequence[str], sites: Sequence[str], services: RoundServices
    ) -> None:
        """`request.updates` has this site's own update, if it has trained."""
        self._request = request
        self._site = services.messenger.site
        self._sites = sites
        self._others = [site for site in sites if site != self._site]
        self._leader = owners[0]
        self._owners = [site for site in sites if site in owners]  # so that a new leader does not move the shards
        self._messenger = services.messenger
        self._tracker = services.tracker
        self._agreed = services.agreed
        self._tolerant = services.tolerant
        self._model_bytes = services.model_bytes
        self._load = services.load
        self._offload: Offload = services.compute
        self._warn = services.warn
        self._take = services.take
        self._result: tuple[Packed, Packed | None] | None = None
        self._digests: list[bytes] = []

    async def run(self) -> Aggregated:
        """Return the new model and state. Only the leader gets the contributors."""
        self._agreed.replace({})
        if needs_no_sharing(self._messenger, self._sites, self._model_bytes):
            return await self._run_at_leader_alone()
        with self._tracker.sharing():
            result = await self._average_together()
        made = [result.model, result.strategy_state]
        self._agreed.replace({digest: model for digest, model in zip(self._digests, made, strict=False) if model})
        return result

    @abstractmethod
    async def _average_together(self) -> Aggregated:
        """Do this site's part of the round, and return once all sites are known to have the same result."""

    @abstractmethod
    async def _average_alone(self, updates: dict[str, Update]) -> Aggregated:
        """Make the same bytes from all sites' updates, with no messages."""

    async def _run_at_leader_alone(self) -> Aggregated:
        """Give sites that are in one process the same bytes from one average, which is then held only once."""
        await self._messenger.send([self._leader], UPDATE, self._request.updates.get(self._site), "the update")
        if self._site != self._leader:
            model, state = await self._take(PIECE, self._leader)
            return Aggregated(await source_of(model).load(), {}, state and await source_of(state).load())
        updates = {site: update for site in self._sites if (update := await self._take(UPDATE, site)) is not None}
        with self._tracker.doing("transfer", "averaging"):
            result = await self._average_alone(updates)
        made = (model_of(result.model), result.strategy_state and model_of(result.strategy_state))
        await self._messenger.send(self._others, PIECE, made, "the model")
        return result

    async def _reduce_and_gather(
        self, shards: Mapping[str, Sequence[Range]], reduced: AsyncGenerator[Packed, None], placer: PiecePlacer
    ) -> tuple[bool, tuple[str, str] | None]:
        """Offer all sites the `reduced` pieces of this site's shard, and place every owner's.

        Returns whether all pieces came, and if this site has refused an update, its site and the reason.
        """
        async with asyncio.TaskGroup() as group:
            refused = group.create_task(self._offer(reduced)) if shards.get(self._site) else None
            complete = [group.create_task(self._gather(placer, *shard)) for shard in shards.items()]
        return all(task.result() for task in complete), refused.result() if refused else None

    async def _offer(self, reduced: AsyncGenerator[Packed, None]) -> tuple[str, str] | None:
        """Offer all sites each piece. If this site refuses an update, send None and return why."""
        try:
            async with aclosing(reduced):
                async for piece in reduced:
                    await self._messenger.send(self._sites, PIECE, model_of(piece), "the model")
        except RefusedUpdate as refusal:
            await self._messenger.send(self._sites, PIECE, None, "the model")
            return refusal.site, refusal.reason
        return None

    async def _gather(self, placer: PiecePlacer, owner: str, pieces: Sequence[Range]) -> bool:
        """Fetch each of an owner's pieces as soon as it is offered. Returns False if the owner has stopped early."""
        async with asyncio.TaskGroup() as group:
            for piece in pieces:
                _, offered = await self._messenger.take(PIECE, owner)
                if not isinstance(offered, Model):
                    return False
                group.create_task(placer.place(piece, source_of(offered), self._offload, is_own=owner == self._site))
        return True

    async def _keep_result(self, omission: Omission, mean: Packed, rule: StrategyRule | None) -> None:
        """Keep the new model and the strategy's state, and their digests."""
        await self._offload(mean.check_finite)  # before any site's code gets it, and is blamed for the outcome
        self._result = (omission.whole_model(mean), rule.state() if rule else None)
        self._digests = [await self._offload(self._digest_of, made) for made in self._result if made is not None]

    @staticmethod
    def _digest_of(model: Packed) -> bytes:
        return model_digest(model)

    def _agreed_result(self, digests: Mapping[str, list[bytes]]) -> tuple[Packed, Packed | None]:
        """Return this site's model and state, or fail if any site's `digests` are not theirs."""
        odd = [site for site, theirs in digests.items() if theirs != self._digests]
        if odd or self._result is None:
            raise Error(
                f"the round's model or the strategy's state at {listing(odd or self._owners, 3)} is not the one at "
                f"{self._site}. Either the strategy computes differently on different machines, which `shards: 1` "
                "allows without `bits`, or a site has sent different parts of the model to different sites"
            )
        return self._result


def converted(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"a peer sent a malformed value: {error}") from None
