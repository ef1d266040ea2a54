"""A shared round in which the updates travel as they are, and give the bytes of one aggregator's average.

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

import numpy as np
from msgspec import Struct, structs

from ...errors import ProtocolError
from ...tensors.average import RefusedUpdate, Term, clipping_scales, start_from
from ...tensors.frozen.selection import without
from ...tensors.frozen.split_model import SplitModel, SplitSource, select
from ...tensors.layout import Layout, Range
from ...tensors.merge import common_layout, in_layout
from ...tensors.model import model_of, source_of
from ...tensors.packed import Packed, Source
from ...tensors.shards.dealing import ShardSource, cut, length_of
from ...tensors.shards.reducer import ShardReducer
from ...workflow.records import Score, Update
from ..aggregation import Aggregated, Omission, aggregate, find_omission, load_start
from .outline import Outline, describe, describe_model, outline_of
from .shared_round import ORDER, REPORT, SHARD, UPDATE, SharedRound, converted

MAX_KEPT = 2  # models' worth of shards that an owner keeps in memory between the two orders of `clip_norm`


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


class FloatRound(SharedRound):
    """One site's part in a shared round whose owners are sent the updates' own numbers."""

    _base: Packed | None = None
    _old_state: Packed | None = None
    _shards: Sequence[Source] = ()  # of the contributors' updates, at an owner

    async def _average_alone(self, updates: dict[str, Update]) -> Aggregated:
        return await self._aggregate(updates, None)

    async def _average_together(self) -> Aggregated:
        own = self._request.updates.get(self._site)
        described = None if own is None else (describe_model(await self._messenger.load(own.model)), own.score)
        await self._messenger.send([self._leader], UPDATE, described, "the update")
        self._base, self._old_state = await load_start(self._request, self._load)
        return await (self._lead() if self._site == self._leader else self._follow())

    # The leader.

    async def _lead(self) -> Aggregated:
        updates = {}
        for site in self._sites:
            match await self._take(UPDATE, site):
                case [described, Score() as score]:
                    updates[site] = Update(model_of(outline_of(described)), score)
                case None:
                    pass
                case _:
                    raise ProtocolError(f"{site} sent something other than an update to be averaged")
        result = await self._aggregate(updates, self._combine)
        await self._messenger.send(self._others, ORDER, None, "an order")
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
        return self._agreed_result({site: report.digests for site, report in reports.items()})

    async def _give(self, order: AveragingOrder, layout: Layout, omission: Omission) -> dict[str, AveragingReport]:
        """Have every site carry out the order, and return their reports. Raises the refusal of an update."""
        layouts = (describe(layout), omission.whole and describe(omission.whole, omission.frozen))
        ones = [1.0] * len(order.contributors)
        for_others = structs.replace(order, weights=ones, scales=order.scales and ones)
        for is_owner, told in ((True, order), (False, for_others)):
            sites = [site for site in self._others if (site in self._owners) == is_owner]
            await self._messenger.send(sites, ORDER, (structs.asdict(told), *layouts), "an order")
        own = await self._carry_out(order, layout, omission)
        reports = {
            site: own if site == self._site else converted(await self._take(REPORT, site), AveragingReport)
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
        while (message := await self._take(ORDER, self._leader)) is not None:
            fields, summed, whole = message
            order = converted(fields, AveragingOrder)
            omission = Omission(None, None, frozenset(order.skipped))
            if whole is not None and isinstance(outline := outline_of(whole), SplitSource):
                with self._tracker.doing("transfer", "fetching a model"):
                    holder = await source_of(whole[1]).load()
                assert isinstance(holder, SplitModel)  # `outline_of` has seen to it
                omission = omission._replace(frozen=holder.frozen, whole=outline.layout)
            report = await self._carry_out(order, outline_of(summed).layout, omission)
            await self._messenger.send([self._leader], REPORT, structs.asdict(report), "a report")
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
            reduced = reducer.reduce(terms, pieces, self._offload)
            complete, refused = await self._reduce_and_gather(shards, reduced, reducer)
            if not complete:
                return AveragingReport(refused=refused)
            await self._keep_result(omission, reducer.result(), rule)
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
                await self._messenger.send([owner], SHARD, shard, "the update")
        self._shards = offers = list[Source]()
        for site in order.contributors if self._site in shards else ():
            if not isinstance(offered := await self._take(SHARD, site), Update):
                raise ProtocolError(f"{site} sent something other than a shard of its update")
            offers.append(source_of(offered.model))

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
