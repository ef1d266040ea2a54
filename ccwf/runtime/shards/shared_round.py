"""One round's average, shared among the sites. All of them run this at the same time.

    each site -> leader:         its update's description and score
    leader -> each site:         an order, with the one list of contributors and the layout of the average
    contributor -> each owner:   that owner's shard of its update
    owner -> each site:          the reduced pieces of its shard, one by one
    each site -> leader:         a report, with the digests of its new model and of its strategy's state
    leader -> each site:         the word that all digests agree

If an owner refuses an update, a tolerant job's leader gives a new order without it. Under `clip_norm` the first order
has the owners only measure their shards. They use them again for the second, which says how far each is scaled down.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, structs

from ...errors import Error, ProtocolError, listing
from ...tensors.average import Offload, RefusedUpdate, Term, clipping_scales, start_from
from ...tensors.frozen.selection import without
from ...tensors.frozen.split_model import SplitModel, SplitSource, select
from ...tensors.layout import Layout, Range
from ...tensors.merge import common_layout, in_layout
from ...tensors.model import Model, model_of, source_of
from ...tensors.packed import Packed, Source
from ...tensors.shards.dealing import ShardSource, cut, length_of
from ...tensors.shards.reducer import ShardReducer
from ...workflow.controller_base import AggregationRequest
from ...workflow.records import Score, Update
from ..activity import ActivityTracker
from ..aggregation import Aggregated, Omission, aggregate, find_omission, load_start
from ..messenger import Messenger
from .agreed_models import AgreedModels, model_digest
from .one_process import needs_no_sharing
from .outline import Outline, describe, describe_model, outline_of

T = TypeVar("T")

MAX_KEPT = 2  # models' worth of shards that an owner keeps in memory between the two orders of `clip_norm`

# A workflow's own topics are reprs of tuples, so these never clash with them. The record of what left shows them.
_UPDATE = "update's description"
_ORDER = "order to average"
_SHARD = "shard of an update"
_PIECE = "piece of the average"
_REPORT = "report on the average"


class AveragingOrder(Struct, frozen=True):
    """The leader's word on one attempt at the average. It makes all owners use the same updates in the same way."""

    contributors: list[str]
    weights: list[float]
    """Those of the contributors. Only an owner is told them."""
    skipped: list[str]
    only_measure: bool = False
    scales: list[float] | None = None
    """Under `clip_norm`, once the updates are measured: what each one's change is multiplied by."""


class AveragingReport(Struct, frozen=True):
    """What has come of an `AveragingOrder` at one site."""

    refused: tuple[str, str] | None = None
    """The first update that this owner could not use: its site, and the reason."""
    squares: list[list[float]] = []
    """For each contributor, the squared length of its change in each block of this owner's shard."""
    digests: list[bytes] = []
    """Of the new model and the strategy's state, unless an owner has refused an update."""


class SharedRound:
    """One site's part in one call of `aggregate_in_shards`. The first of the `owners` is the leader."""

    def __init__(
        self,
        request: AggregationRequest,
        owners: Sequence[str],
        sites: Sequence[str],
        *,
        messenger: Messenger,
        tracker: ActivityTracker,
        agreed: AgreedModels,
        tolerant: bool,
        model_bytes: int,
        load: Callable[[Model], Awaitable[Packed]],
        offload: Offload,
        warn: Callable[[str, str | None], None],
    ) -> None:
        """`request.updates` has this site's own update, if it has trained. `model_bytes` is the same at all sites."""
        self._request = request
        self._site = messenger.site
        self._sites = sites
        self._leader = owners[0]
        self._owners = [site for site in sites if site in owners]  # so that a new leader does not move the shards
        self._messenger = messenger
        self._tracker = tracker
        self._agreed = agreed
        self._tolerant = tolerant
        self._model_bytes = model_bytes
        self._load = load
        self._offload = offload
        self._warn = warn
        self._base: Packed | None = None
        self._old_state: Packed | None = None
        self._shards: list[Source] = []  # of the contributors' updates, at an owner
        self._result: tuple[Packed, Packed | None] | None = None
        self._digests: list[bytes] = []

    async def run(self) -> Aggregated:
        """Return the new model and state. Only the leader gets the contributors."""
        self._agreed.replace({})
        if needs_no_sharing(self._messenger, self._sites, self._model_bytes):
            return await self._run_at_leader_alone()
        own = self._request.updates.get(self._site)
        described = None if own is None else (describe_model(await self._messenger.load(own.model)), own.score)
        await self._messenger.send([self._leader], _UPDATE, described, "the update")
        self._base, self._old_state = await load_start(self._request, self._load)
        result = await (self._lead() if self._site == self._leader else self._follow())
        made = [result.model, result.strategy_state]
        self._agreed.replace({digest: model for digest, model in zip(self._digests, made, strict=False) if model})
        return result

    async def _run_at_leader_alone(self) -> Aggregated:
        """Give sites that are in one process the same bytes from one average, which is then held only once."""
        await self._messenger.send([self._leader], _UPDATE, self._request.updates.get(self._site), "the update")
        if self._site != self._leader:
            model, state = await self._take(_PIECE, self._leader)
            return Aggregated(await source_of(model).load(), {}, state and await source_of(state).load())
        updates = {site: update for site in self._sites if (update := await self._take(_UPDATE, site)) is not None}
        with self._tracker.doing("transfer", "averaging"):
            result = await self._aggregate(updates, None)
        made = (model_of(result.model), result.strategy_state and model_of(result.strategy_state))
        await self._messenger.send([site for site in self._sites if site != self._site], _PIECE, made, "the model")
        return result

    # The leader.

    async def _lead(self) -> Aggregated:
        updates = {}
        for site in self._sites:
            match await self._take(_UPDATE, site):
                case [described, Score() as score]:
                    updates[site] = Update(model_of(outline_of(described)), score)
                case None:
                    pass
                case _:
                    raise ProtocolError(f"{site} sent something other than an update to be averaged")
        result = await self._aggregate(updates, self._combine)
        await self._messenger.send([site for site in self._sites if site != self._site], _ORDER, None, "an order")
        return result

    async def _aggregate(
        self, updates: dict[str, Update], combine: Callable[..., Awaitable[tuple[Packed, Packed | None]]] | None
    ) -> Aggregated:
        return await aggregate(
            self._request._replace(updates=updates),
            site_order=self._sites,
            tolerant=self._tolerant,
            load=self._load,
            offload=self._offload,
            warn=self._warn,
            combine=combine,
        )

    async def _combine(self, terms: Sequence[Term]) -> tuple[Packed, Packed | None]:
        """Have the sites average these updates, of which only the descriptions are here."""
        omission, self._base = await find_omission(terms, self._base, self._old_state, self._offload)
        skipped = omission.skipped
        summed = [term._replace(source=Outline(without(term.source.layout, skipped))) for term in terms]
        layout = common_layout(summed, without(self._base.layout, skipped) if self._base else None)
        order = AveragingOrder([term.site for term in terms], [float(term.weight) for term in terms], sorted(skipped))
        if (clip_norm := self._request.clip_norm) is not None:
            reports = await self._give(structs.replace(order, only_measure=True), layout, omission)
            measured = [report.squares for report in reports.values() if report.squares]
            squares = [[square for shard in measured for square in shard[index]] for index in range(len(terms))]
            order = structs.replace(order, scales=clipping_scales(squares, clip_norm).tolist())
        reports = await self._give(order, layout, omission)
        odd = [site for site, report in reports.items() if report.digests != self._digests]
        if odd or self._result is None:
            raise Error(
                f"the round's model or the strategy's state at {listing(odd or self._owners, 3)} is not the one at "
                f"{self._site}. Either the strategy computes differently on different machines, which `shards: 1` "
                "allows, or a site has sent different parts of the model to different sites"
            )
        return self._result

    async def _give(self, order: AveragingOrder, layout: Layout, omission: Omission) -> dict[str, AveragingReport]:
        """Have every site carry out the order, and return their reports. Raises the refusal of an update."""
        layouts = (describe(layout), omission.whole and describe(omission.whole, omission.frozen))
        ones = [1.0] * len(order.contributors)
        for_others = structs.replace(order, weights=ones, scales=order.scales and ones)
        for is_owner, told in ((True, order), (False, for_others)):
            sites = [site for site in self._sites if site != self._site and (site in self._owners) == is_owner]
            await self._messenger.send(sites, _ORDER, (structs.asdict(told), *layouts), "an order")
        own = await self._carry_out(order, layout, omission)
        reports = {
            site: own if site == self._site else _converted(await self._take(_REPORT, site), AveragingReport)
            for site in self._sites
        }
        for site, report in reports.items():
            if site not in self._owners and (report.refused or report.squares):
                raise ProtocolError(f"{site} reported on a shard, and owns none")
            if report.refused and report.refused[0] in order.contributors:
                raise RefusedUpdate(*report.refused)
            if report.refused or len(report.squares) not in (0, len(order.contributors)):
                raise ProtocolError(f"{site} reported on other updates than the round's")
        return reports

    # The other sites.

    async def _follow(self) -> Aggregated:
        while (message := await self._take(_ORDER, self._leader)) is not None:
            fields, summed, whole = message
            order = _converted(fields, AveragingOrder)
            omission = Omission(None, None, frozenset(order.skipped))
            if whole is not None and isinstance(outline := outline_of(whole), SplitSource):
                with self._tracker.doing("transfer", "fetching a model"):
                    holder = await source_of(whole[1]).load()
                assert isinstance(holder, SplitModel)  # `outline_of` has seen to it
                omission = omission._replace(frozen=holder.frozen, whole=outline.layout)
            report = await self._carry_out(order, outline_of(summed).layout, omission)
            await self._messenger.send([self._leader], _REPORT, structs.asdict(report), "a report")
        if self._result is None:
            raise ProtocolError(f"{self._leader} closed a round that has no model")
        model, state = self._result
        return Aggregated(model, {}, state)

    # Every site.

    async def _carry_out(self, order: AveragingOrder, layout: Layout, omission: Omission) -> AveragingReport:
        self._result = None
        self._digests = []
        rule, base = omission.rule_and_base(self._base, self._old_state, self._request)
        scales = None if self._request.clip_norm is None else np.array(order.scales or [1.0] * len(order.contributors))
        reducer = ShardReducer(order.contributors, layout, rule, start_from(base, layout, rule), scales)
        shards = dict(zip(self._owners, reducer.shards(len(self._owners)), strict=True))
        shards = {owner: pieces for owner, pieces in shards.items() if pieces}
        pieces = shards.get(self._site, [])
        with self._tracker.doing("transfer", "averaging"):
            if order.scales is None:  # else the owners still have the shards that they measured
                await self._exchange_shards(order, layout, shards)
            own = zip(order.contributors, self._shards, order.weights, strict=False)
            terms = [Term(site, ShardSource(layout, pieces, shard), weight) for site, shard, weight in own]
            if order.only_measure:
                return await self._measure(reducer, terms, pieces)
            self._shards = []
            async with asyncio.TaskGroup() as group:
                nearly_reduced = asyncio.Event()
                refused = group.create_task(self._reduce(reducer, terms, pieces, nearly_reduced))
                refused.add_done_callback(lambda _: nearly_reduced.set())
                # Gathering any sooner would let the fast lanes crowd out a slow one, for which all sites then wait.
                await nearly_reduced.wait()
                complete = [group.create_task(self._gather(reducer, *shard)) for shard in shards.items()]
            if not all(task.result() for task in complete):
                return AveragingReport(refused=refused.result())
            mean = reducer.result()
            await self._offload(mean.check_finite)  # before any site's code gets it, and is blamed for the outcome
            self._result = (omission.whole_model(mean), rule.state() if rule else None)
            self._digests = [await self._offload(model_digest, made) for made in self._result if made is not None]
        return AveragingReport(digests=self._digests)

    async def _exchange_shards(self, order: AveragingOrder, layout: Layout, shards: dict[str, list[Range]]) -> None:
        """Offer each owner its shard of this site's update, and no other byte. An owner then waits for its offers."""
        if self._site in order.contributors:
            if (own := self._request.updates.get(self._site)) is None:
                raise ProtocolError(f"{self._leader} asked for an update that {self._site} does not have")
            summed = in_layout(select(await self._messenger.load(own.model), order.skipped), layout)
            for owner, pieces in shards.items():
                # As an update, so that the record of what left the site calls it one.
                shard = Update(model_of(await cut(summed, pieces)), Score(own.score.examples))
                await self._messenger.send([owner], _SHARD, shard, "the update")
        self._shards = []
        for site in order.contributors if self._site in shards else ():
            if not isinstance(offered := await self._take(_SHARD, site), Update):
                raise ProtocolError(f"{site} sent something other than a shard of its update")
            self._shards.append(source_of(offered.model))

    async def _measure(self, reducer: ShardReducer, terms: Sequence[Term], pieces: Sequence[Range]) -> AveragingReport:
        if not pieces:
            return AveragingReport()
        # Shards that stay here travel only once. Few owners of many updates would hold too much, so they read twice.
        if len(terms) * length_of(pieces) <= MAX_KEPT * terms[0].source.layout.nbytes:
            async with asyncio.TaskGroup() as group:
                for shard in self._shards:
                    group.create_task(shard.load())
        try:
            return AveragingReport(squares=await reducer.measure(terms, pieces, self._offload))
        except RefusedUpdate as refusal:
            return AveragingReport(refused=(refusal.site, refusal.reason))

    async def _reduce(
        self, reducer: ShardReducer, terms: Sequence[Term], pieces: Sequence[Range], nearly_reduced: asyncio.Event
    ) -> tuple[str, str] | None:
        """Offer all sites each piece of this site's shard. If it refuses an update, send None and return why."""
        if not pieces:
            return None
        left = len(pieces)
        try:
            async with aclosing(reducer.reduce(terms, pieces, self._offload)) as reduced:
                async for piece in reduced:
                    await self._messenger.send(self._sites, _PIECE, model_of(piece), "the model")
                    left -= 1
                    if left <= 1:
                        nearly_reduced.set()
        except RefusedUpdate as refusal:
            await self._messenger.send(self._sites, _PIECE, None, "the model")
            return refusal.site, refusal.reason
        return None

    async def _gather(self, reducer: ShardReducer, owner: str, pieces: Sequence[Range]) -> bool:
        """Fetch each of an owner's pieces as soon as it is offered. Returns False if the owner has stopped early."""
        async with asyncio.TaskGroup() as group:
            for piece in pieces:
                _, offered = await self._messenger.take(_PIECE, owner)
                if not isinstance(offered, Model):
                    return False
                group.create_task(reducer.place(piece, source_of(offered), self._offload, is_own=owner == self._site))
        return True

    async def _take(self, topic: str, sender: str) -> Any:
        with self._tracker.doing("wait", f"waiting for {sender} on the {topic}"):
            return (await self._messenger.take(topic, sender))[1]


def _converted(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"a peer sent a malformed value: {error}") from None
