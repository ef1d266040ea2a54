"""A shared round in which changes travel as integers, both ways.

    all sites:                 the small sum of their figures, by the round's `Summing`
    sender -> each owner:      that owner's shard of its integers
    owner -> each site:        the summed pieces of its shard, one by one
    each site -> leader:       the digests of its new model and of its strategy's state
    leader -> each site:       the word that all digests agree

Apart from the `Summing`, no message has a site's weight, score, peak or norm, nor a description of its update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import Error, ProtocolError, SiteError
from ...tensors.average import RefusedUpdate, start_from
from ...tensors.fixed_point.figures import Figures, MeasuredUpdate, measure, no_figures
from ...tensors.fixed_point.new_model import NewModel
from ...tensors.fixed_point.totals import RoundTotals
from ...tensors.fixed_point.vector import IntegerVector, SiteIntegers
from ...tensors.frozen.selection import without
from ...tensors.frozen.split_model import SplitModel, names_to_freeze, split_on
from ...tensors.layout import Range, TensorError
from ...tensors.model import Model, model_of, source_of
from ...tensors.packed import CHUNK, Packed, Source, pack_arrays
from ...tensors.shards.dealing import ShardSource, deal
from ...workflow.controller_base import AggregationRequest
from ...workflow.records import Score, Update
from ...workflow.strategy import Strategy
from ..aggregation import Aggregated, Omission
from ..strategy_rule import StrategyRule, names_without_state
from .ring_shards import SumPlacer, add_shards, add_vector, offered_shard
from .shared_round import ORDER, REPORT, SHARD, RoundServices, SharedRound, converted
from .summing import Masking, OpenSumming, Summing

WIDTHS = (8, 16, 32)
MAX_UNSHARED = 64 * 1024  # bytes of integers up to which the leader is the only owner, which saves N² messages


class _Plan(NamedTuple):
    """What a site works out from the totals, before any integer travels."""

    totals: RoundTotals
    vector: IntegerVector
    omission: Omission
    rule: StrategyRule | None
    model: NewModel


class IntegerRound(SharedRound):
    """One site's part in a shared round whose owners add integers. Every site turns their sum into the new model."""

    def __init__(
        self,
        request: AggregationRequest,
        owners: Sequence[str],
        sites: Sequence[str],
        services: RoundServices,
        summing: Summing | None = None,
    ) -> None:
        """Without `summing`, nothing is masked."""
        super().__init__(request, owners, sites, services)
        if request.bits not in (None, *WIDTHS):
            raise Error("bits is 8, 16 or 32")
        if request.strategy is not None and type(request.strategy).reduce is not Strategy.reduce:
            raise Error("a strategy with a `reduce` needs each site's update, and integers give only their sum")
        if request.model is None:
            raise Error("changes as integers need the model that the round started from")
        self._start = request.model
        self._open_summing = OpenSumming(request, self._leader, sites, services)
        self._summing = summing or self._open_summing

    async def _average_together(self) -> Aggregated:
        base = await self._load(self._start)
        own = self._request.updates.get(self._site)
        with self._tracker.doing("transfer", "averaging"):
            measured, score = (None, None) if own is None else await self._measure(self._site, own, base)
        figures = measured.figures if measured else no_figures(base.layout)
        totals, senders, contributors = await self._summing.small_sum(figures, score)
        plan = await self._plan(totals, base)
        # This ties the round to these totals. It comes before their check, or a site could be tried with one after
        # another, and would show its figures by the first on which it fails.
        masking = await self._summing.masking(plan.vector.digest())
        integers = None
        if own and measured and self._site in senders:
            await self._check_totals(plan.totals, figures)
            integers = SiteIntegers(plan.vector, measured, await source_of(own.model).load(), base)
        with self._tracker.doing("transfer", "averaging"):
            await self._sum_integers(plan, integers, senders, masking)
            await self._keep_result(plan.omission, plan.model.result(), plan.rule)
        model, state = await self._compare_results()
        return Aggregated(model, contributors, state)

    async def _average_alone(self, updates: dict[str, Update]) -> Aggregated:
        """It reads each update twice and holds one at a time, since a pool may keep them on its disk."""
        base = await self._load(self._start)
        nothing = no_figures(base.layout)
        measurements = {site: await self._measure(site, update, base) for site, update in updates.items()}
        stand_ins = {
            site: Update(model_of(pack_arrays(measured.figures if measured else nothing)), score)
            for site, (measured, score) in measurements.items()
        }
        totals, senders, contributors = await self._open_summing.add_up(stand_ins, nothing)
        plan = await self._plan(totals, base)
        total = np.zeros(plan.vector.layout.nbytes, np.uint8)
        for site, (measured, _) in measurements.items():
            if measured and site in senders:
                integers = SiteIntegers(plan.vector, measured, await source_of(updates[site].model).load(), base)
                await self._offload(add_vector, total, plan.vector.layout, integers, CHUNK)
        await self._offload(plan.model.place_unsent)
        await self._offload(plan.model.place, 0, total)
        mean = plan.model.result()
        await self._offload(mean.check_finite)
        return Aggregated(plan.omission.whole_model(mean), contributors, plan.rule.state() if plan.rule else None)

    async def _measure(self, site: str, update: Update, base: Packed) -> tuple[MeasuredUpdate | None, Score]:
        """Measure an update that has any weight. In a tolerant job, the score of one that is refused says why."""
        score = update.score
        factors = {other: self._request.site_weights.get(other, 1) for other in self._sites}
        if not (weight := (score.examples - score.rounded_up_by) * factors[site]) > 0:
            return None, score
        model = await source_of(update.model).load()

        def measured() -> MeasuredUpdate:
            return measure(
                site,
                model,
                base,
                weight=weight / max(factors.values()),  # so that no size of site_weights leaves the exact sum's range
                counted=score.counted,
                omitted=score.omitted,
                clip_norm=self._request.clip_norm,
                sites=len(self._sites),
            )

        try:
            return await self._offload(measured), score
        except TensorError as error:
            if not self._tolerant:
                raise RefusedUpdate(site, str(error)) from None
            return None, Score(refused=str(error))

    async def _check_totals(self, totals: RoundTotals, own: Figures) -> None:
        totals.check_includes(own)

    async def _plan(self, summed: Figures, base: Packed) -> _Plan:
        request = self._request
        totals = RoundTotals(summed, base.layout)
        state = await source_of(request.state).load() if request.state else None
        omission = Omission(None, None, frozenset())
        if (names := names_to_freeze(base.layout, totals.omitted)) and names.isdisjoint(totals.changed):
            frozen = await self._messenger.known_parts.cut(base, names)
            split: SplitModel = await self._offload(split_on, base, frozen)
            omission = Omission(frozen, totals.layout, names & names_without_state(state, totals.layout))
            base = split
        rule, summed_base = omission.rule_and_base(base, state, request)
        if request.strategy is None and request.clip_norm is None:
            rule = None  # a plain average has no state
        start = start_from(summed_base, without(totals.layout, omission.skipped), rule)
        assert start is not None  # since `base` is not
        vector = IntegerVector(totals, request.bits, request.clip_norm)
        return _Plan(totals, vector, omission, rule, NewModel(vector, totals, start, rule, request.clip_norm))

    async def _sum_integers(
        self, plan: _Plan, integers: SiteIntegers | None, senders: Sequence[str], masking: Masking | None
    ) -> None:
        """Offer each owner its shard, add this site's own, and make the new model of all owners' sums."""
        layout = plan.vector.layout
        owners = self._owners if layout.nbytes > MAX_UNSHARED else [self._leader]
        shards = {owner: pieces for owner, pieces in zip(owners, deal(layout, len(owners)), strict=True) if pieces}
        context = masking.context if masking else b""
        if self._site in senders:
            for owner, pieces in shards.items():
                offer = (context, model_of(offered_shard(integers, pieces, masking)))
                await self._messenger.send(
                    [owner], SHARD, offer, "the update", of_update=True, masked=masking is not None
                )
        await self._offload(plan.model.place_unsent)
        pieces = shards.get(self._site, [])
        offers = [ShardSource(layout, pieces, await self._take_shard(site, context)) for site in senders if pieces]
        placer = SumPlacer(plan.model, _longest(list(shards.values())))
        complete, _ = await self._reduce_and_gather(shards, add_shards(offers, pieces), placer)
        if not complete:
            raise ProtocolError("an owner sent something other than its part of the sum")

    async def _take_shard(self, site: str, context: bytes) -> Source:
        match await self._take(SHARD, site):
            case [bytes(theirs), Model() as shard]:
                if theirs != context:
                    raise SiteError(site, f"it was given another model, round or earlier sum than {self._site}")
                return source_of(shard)
        raise ProtocolError(f"{site} sent something other than a shard of its update")

    async def _compare_results(self) -> tuple[Packed, Packed | None]:
        """Return the new model and state, once the leader has found all sites' to be the same."""
        await self._messenger.send([self._leader], REPORT, self._digests, "a report")
        if self._site != self._leader:
            await self._take(ORDER, self._leader)
            return self._agreed_result({})
        reports = {site: converted(await self._take(REPORT, site), list[bytes]) for site in self._sites}
        result = self._agreed_result(reports)
        await self._messenger.send(self._others, ORDER, None, "an order")
        return result


def _longest(shards: Sequence[Sequence[Range]]) -> int:
    return max((piece.length for pieces in shards for piece in pieces), default=1)
