"""Turning the sites' histograms into an AUC before a record is committed, while showing them to as few as can be.

A score that goes to the server holds a ticket in place of its histograms, which stay at its site. So does one that goes
to a site, in a sealed view of three sites or more. Whoever has the tickets asks for the AUCs:

    asker -> each holder:        the ticket of the score that is to be pooled, and who the holders are
    each holder -> adding site:  that score's histograms: masked if there are three holders, and else whole
    adding site -> asker:        the AUCs

A site that asks adds them up itself. For the server the starting site does. Each site works that out for itself, so
the server cannot name another.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec

from ..errors import Error, ProtocolError, SiteError
from ..gate.withheld_histograms import MAX_WITHHELD
from ..trust.credentials import SERVER
from ..workflow.pooling.parts import Part, PooledAUC, pooled_auc
from ..workflow.records import Evaluations, Round, Score
from .messenger import Messenger
from .sums.masked_histograms import MaskedHistograms
from .sums.pads import MIN_MASKED
from .sums.slots import hash_of

STRAGGLER_PATIENCE = 30.0  # seconds that one step of pooling may take, in a workflow that leaves stragglers behind
_REQUEST = "pool"  # no topic of a workflow can clash with these, since those are tuples
_HISTOGRAMS = "histograms"
_ANSWER = "pooled"
_CLASSES = {"sum": "a ccwf.Sum", "mean": "a ccwf.Mean", "auc": "a ccwf.AUC", None: "a plain number"}


class Pooler:
    """One job process's part in pooling AUCs, for the length of one view."""

    def __init__(self, messenger: Messenger, starting_site: str, warn: Callable[[str, str | None], None]) -> None:
        self.leaves_stragglers = False
        """Whether the workflow has shown, by a `gather` with a limit, that it does not wait for a stuck site."""
        self._messenger = messenger
        self._starting_site = starting_site
        self._masked = MaskedHistograms(messenger)
        self._warn = warn
        self._requests = itertools.count()
        self._answers: dict[bytes, dict[str, PooledAUC]] = {}
        """The AUCs of the latest sets of tickets, since a site takes each ticket only once."""

    async def pool_record(self, record: Round | Evaluations) -> Round | Evaluations:
        """Return the record with every set of scores pooled, so that it holds no histogram."""
        if isinstance(record, Round):
            return await self._pool_round(record)
        by_model = {model: await self.pool(scores) for model, scores in record.by_model().items()}
        rows = {site: {model: by_model[model][site] for model in row} for site, row in record.scores.items()}
        return replace(record, scores=rows)

    async def _pool_round(self, record: Round) -> Round:
        return replace(
            record,
            contributors=await self.pool(record.contributors),
            scores=await self.pool(record.scores),
            previous=None if record.previous is None else await self._pool_round(record.previous),
        )

    async def pool(self, scores: Mapping[str, Score]) -> dict[str, Score]:
        """Return the sites' scores of one model, with each AUC's overall value in place of its histograms."""
        if not any(score.pooled for score in scores.values()):
            return dict(scores)
        counted = {site: score for site, score in scores.items() if score.examples}
        _check_same_kinds(counted)
        if tickets := _tickets_in(counted):
            aucs = await self._aucs_for(tickets, counted)
        else:
            aucs = _aucs_of([score.pooled for score in counted.values()])
        for name, auc in aucs.items():
            if math.isnan(auc.value):
                self._warn(f"the AUC {name!r} is not defined, since the sites together have only one class", None)
            elif auc.too_coarse:
                advice = "Give scores that lie further apart, such as logits"
                self._warn(f"the AUC {name!r} may be off by over 0.001: too many scores share a bin. {advice}", None)
        return {site: _with_overall(score, aucs) for site, score in scores.items()}

    async def _aucs_for(self, tickets: dict[str, int], scores: Mapping[str, Score]) -> dict[str, PooledAUC]:
        """The AUCs of scores of which some have these tickets. The sites are asked only the first time."""
        site = self._messenger.site
        whole = {holder: score for holder, score in scores.items() if _histograms_in(score)}  # which were never sent
        if whole.keys() - {site}:
            raise Error("each score with an AUC must be pooled under the name of the site that it comes from")
        key = hash_of(sorted(tickets.items()), [_histograms_in(score) for score in whole.values()])
        if key not in self._answers:
            own = _tickets_in({site: self._messenger.without_histograms(whole[site])} if whole else {})
            self._answers[key] = await self._ask_sites(tickets | own)
            if len(self._answers) > MAX_WITHHELD:
                del self._answers[next(iter(self._answers))]
        return self._answers[key]

    async def _ask_sites(self, tickets: dict[str, int]) -> dict[str, PooledAUC]:
        """Have the adding site compute the AUCs of the scores with these tickets."""
        messenger = self._messenger
        number = next(self._requests)
        adding_site = self._adding_site_for(messenger.site)
        for site in dict.fromkeys([*tickets, adding_site]):
            # A holder needs the list only for its masks. Without those, there may be thousands of sites.
            holders = list(tickets) if site == adding_site or messenger.masks_histograms else []
            await messenger.send([site], _REQUEST, (number, tickets.get(site), holders), "a request to pool")
        _, aucs = await messenger.take(f"{_ANSWER} {number}", adding_site)
        return msgspec.convert(aucs, dict[str, PooledAUC])

    def _adding_site_for(self, asker: str) -> str:
        return self._starting_site if asker == SERVER else asker

    async def answer_requests(self) -> None:
        """At a site: do its part in each request to pool, until cancelled. Requests may overlap."""
        latest: dict[str, int] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                asker, request = await self._messenger.take(_REQUEST, None)
                number, ticket, holders = msgspec.convert(request, tuple[int, int | None, list[str]])
                # The number is part of what the pads depend on, and no pad may cover two histograms.
                if number <= latest.get(asker, -1) or len(set(holders)) < len(holders):
                    raise ProtocolError(f"{asker} repeated a request to pool, or a site in it")
                latest[asker] = number
                name = f"{number} for {asker}"
                adding_site = self._adding_site_for(asker)
                if ticket is not None:
                    score = self._messenger.withheld.take(ticket)
                    group.create_task(self._contribute(name, score, holders, adding_site))
                if adding_site == self._messenger.site:
                    group.create_task(self._add_up(name, holders, asker, f"{_ANSWER} {number}"))

    def _are_masked(self, holders: list[str]) -> bool:
        return self._messenger.masks_histograms and len(holders) >= MIN_MASKED

    async def _contribute(self, name: str, score: Score, holders: list[str], adding_site: str) -> None:
        if self._are_masked(holders):
            await self._masked.contribute(name, score, holders, adding_site)
        else:
            await self._messenger.send([adding_site], f"{_HISTOGRAMS} {name}", score, "a score", with_histograms=True)

    async def _add_up(self, name: str, holders: list[str], asker: str, reply_to: str) -> None:
        patience = STRAGGLER_PATIENCE if self.leaves_stragglers else None
        try:
            if self._are_masked(holders):
                aucs = await self._masked.add_up(name, holders, patience)
            else:
                async with asyncio.timeout(patience):
                    aucs = await self._add_whole(name, holders)
        except TimeoutError:  # a second try without that site would show its histograms, as the difference
            self._messenger.close(f"{_HISTOGRAMS} {name}")
            self._warn(
                "an AUC has no overall value in some rounds, since a site stopped answering after its score", None
            )
            aucs = {}
        await self._messenger.send([asker], reply_to, aucs, "the pooled AUCs")

    async def _add_whole(self, name: str, holders: list[str]) -> dict[str, PooledAUC]:
        scores = [(await self._messenger.take(f"{_HISTOGRAMS} {name}", holder))[1] for holder in holders]
        if not all(isinstance(score, Score) for score in scores):
            raise ProtocolError("a peer sent something other than a score to be pooled")
        return _aucs_of([score.pooled for score in scores])


def _histograms_in(score: Score) -> dict[str, bytes]:
    return {name: part.histogram for name, part in score.pooled.items() if part.histogram}


def _tickets_in(scores: Mapping[str, Score]) -> dict[str, int]:
    return {
        site: part.ticket for site, score in scores.items() for part in score.pooled.values() if part.ticket is not None
    }


def _aucs_of(sites_parts: list[dict[str, Part]]) -> dict[str, PooledAUC]:
    by_name: dict[str, list[Part]] = {}
    for parts in sites_parts:
        for name, part in parts.items():
            if part.histogram:
                by_name.setdefault(name, []).append(part)
    return {name: pooled_auc(parts) for name, parts in by_name.items()}


def _with_overall(score: Score, aucs: Mapping[str, PooledAUC]) -> Score:
    parts = dict(score.pooled)
    for name, part in score.pooled.items():
        if part.kind == "auc" and part.overall is None:
            parts[name] = Part("auc", part.count, overall=aucs[name].value if name in aucs else math.nan)
    return replace(score, pooled=parts)


def _check_same_kinds(scores: Mapping[str, Score]) -> None:
    """Refuse a metric that sites give in different forms. A plain NaN fits any, since it is left out anyway."""
    firsts: dict[str, tuple[str, Part | None]] = {}
    for site, score in scores.items():
        for name, value in score.metrics.items():
            part = score.pooled.get(name)
            if part is None and not math.isfinite(value):
                continue
            first_site, first = firsts.setdefault(name, (site, part))
            own_class, other_class = (_CLASSES[given.kind if given else None] for given in (part, first))
            if own_class != other_class:
                raise SiteError(site, f"the metric {name!r} is {own_class} here, and {other_class} at {first_site}")
            if part and first and (part.overall is None) != (first.overall is None):
                raise Error(f"only some of the scores with the AUC {name!r} have been pooled. Pool them all at once")
