"""What a round in integers leaves open: how its small sum is taken, and whether the large one is masked."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ...errors import Error, ProtocolError
from ...tensors.average import RefusedUpdate, Term
from ...tensors.fixed_point.figures import Figures
from ...tensors.model import Model, model_of, source_of
from ...tensors.packed import Packed, pack_arrays
from ...workflow.controller_base import AggregationRequest
from ...workflow.records import Score, Update
from ..aggregation import aggregate
from ..sums.exact_encoding import ExactEncoding, checked_arrays
from ..sums.rings import Ring, Vector
from .shared_round import ORDER, UPDATE, RoundServices, converted


class SmallSum(NamedTuple):
    """The outcome of a round's small sum at one site."""

    totals: Figures
    senders: Sequence[str]
    """The sites whose integers the owners add. One that has no weight sends zeros."""
    contributors: dict[str, Score]
    """What the round's record says of each site, at the leader."""


class Masking(NamedTuple):
    """What hides one site's integers from the owners."""

    context: bytes
    """What the masks depend on. An owner refuses a shard with another context, whose masks would not cancel."""
    apply: Callable[[Vector, Ring, int], None]
    """Masks, in place, a part of the vector that is in one ring and begins at this byte."""


class Summing(Protocol):
    """The two steps in which a masked round differs from an open one. Every site takes both, once, in this order."""

    async def small_sum(self, figures: Figures, score: Score | None) -> SmallSum:
        """Add up all sites' figures, exactly. `score` is that of this site's update, if it has trained."""

    async def masking(self, description: bytes) -> Masking | None:
        """`description` is a hash of the large sum's layout, rings and scales."""


class OpenSumming:
    """The `Summing` of a round without masks. The leader sees each site's score and figures, and says who counts."""

    def __init__(self, request: AggregationRequest, leader: str, sites: Sequence[str], services: RoundServices) -> None:
        self._request = request
        self._leader = leader
        self._sites = sites
        self._services = services
        self._messenger = services.messenger

    async def small_sum(self, figures: Figures, score: Score | None) -> SmallSum:
        own = None if score is None else Update(model_of(pack_arrays(figures)), score)
        await self._messenger.send([self._leader], UPDATE, own, "the update")
        contributors: dict[str, Score] = {}
        if self._messenger.site == self._leader:
            given = {site: await self._services.take(UPDATE, site) for site in self._sites}
            if odd := [site for site, update in given.items() if not isinstance(update, Update | None)]:
                raise ProtocolError(f"{odd[0]} sent something other than an update to be averaged")
            totals, senders, contributors = await self.add_up({s: u for s, u in given.items() if u}, figures)
            order = (model_of(pack_arrays(totals)), senders)
            await self._messenger.send(self._sites, ORDER, order, "an order", of_sum=True)
        match await self._services.take(ORDER, self._leader):
            case [Model() as packed, named] if set(senders := converted(named, list[str])) <= set(self._sites):
                return SmallSum((await source_of(packed).load()).views(), senders, contributors)
        raise ProtocolError(f"{self._leader} sent a malformed order to average")

    async def masking(self, description: bytes) -> None:
        return None

    async def add_up(self, updates: Mapping[str, Update], like: Figures) -> SmallSum:
        """At the leader: sum the figures that stand in for the updates' models, and have the shapes of `like`.

        It counts and refuses sites as any average does, and adds as `sum` does, so masks do not change the totals.
        """
        encoding = ExactEncoding.of(like)
        senders: list[str] = []

        def add(total: Vector, site: str, figures: Figures) -> None:
            try:
                if ExactEncoding.of(figures) != encoding:
                    raise Error("it is for another model")
                encoding.add(total, encoding.encode(checked_arrays(figures, len(self._sites))))
            except Error as error:
                raise RefusedUpdate(site, str(error)) from None

        async def combine(terms: Sequence[Term]) -> tuple[Packed, None]:
            senders[:] = [term.site for term in terms]
            total = np.zeros(encoding.nbytes, np.uint8)
            for term in terms:
                await self._services.offload(add, total, term.site, (await term.source.load()).views())
            return pack_arrays(encoding.decode(total)), None

        totals, contributors, _ = await aggregate(
            self._request._replace(updates=updates),
            site_order=self._sites,
            tolerant=self._services.tolerant,
            load=self._services.load,
            offload=self._services.offload,
            warn=self._services.warn,
            combine=combine,
        )
        return SmallSum(totals.views(), senders, contributors)
