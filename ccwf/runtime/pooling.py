"""Turning the sites' histograms into an AUC before a record is committed, without showing them to the server.

A site that commits has the histograms, since they came to it within its peers' scores. The server never has. A score
that goes to it holds a ticket for each, and the histogram stays at its site:

    server -> each site:      the ticket of the score that is to be pooled
    each site -> adding site: that score's histograms, sealed
    adding site -> server:    the AUCs

The adding site is the starting site. Each site works that out for itself, so the server cannot name another.
"""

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

_REQUEST = "pool"  # no topic of a workflow can clash with these, since those are tuples
_HISTOGRAMS = "histograms"
_ANSWER = "pooled"
_CLASSES = {"sum": "a ccwf.Sum", "mean": "a ccwf.Mean", "auc": "a ccwf.AUC", None: "a plain number"}


class Pooler:
    """One job process's part in pooling AUCs, for the length of one view."""

    def __init__(self, messenger: Messenger, adding_site: str, warn: Callable[[str, str | None], None]) -> None:
        self._messenger = messenger
        self._adding_site = adding_site
        self._warn = warn
        self._requests = itertools.count()
        self._answers: dict[frozenset[tuple[str, int]], dict[str, PooledAUC]] = {}
        """At the server: the AUCs of the latest sets of tickets, since a site takes each ticket only once."""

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
            aucs = await self._aucs_for(tickets)
        else:
            aucs = _aucs_of([score.pooled for score in counted.values()])
        for name, auc in aucs.items():
            if math.isnan(auc.value):
                self._warn(f"the AUC {name!r} is not defined, since the sites together have only one class", None)
            elif auc.too_coarse:
                advice = "Give scores that lie further apart, such as logits"
                self._warn(f"the AUC {name!r} may be off by over 0.001: too many scores share a bin. {advice}", None)
        return {site: _with_overall(score, aucs) for site, score in scores.items()}

    async def _aucs_for(self, tickets: dict[str, int]) -> dict[str, PooledAUC]:
        """At the server: the AUCs of the scores with these tickets. The sites are asked only the first time."""
        key = frozenset(tickets.items())
        if key not in self._answers:
            self._answers[key] = await self._ask_sites(tickets)
            if len(self._answers) > MAX_WITHHELD:
                del self._answers[next(iter(self._answers))]
        return self._answers[key]

    async def _ask_sites(self, tickets: dict[str, int]) -> dict[str, PooledAUC]:
        """At the server: have the adding site compute the AUCs of the scores with these tickets."""
        number = next(self._requests)
        for site in dict.fromkeys([*tickets, self._adding_site]):
            senders = list(tickets) if site == self._adding_site else []
            await self._messenger.send([site], _REQUEST, (number, tickets.get(site), senders), "a request to pool")
        _, aucs = await self._messenger.take(f"{_ANSWER} {number}", self._adding_site)
        return msgspec.convert(aucs, dict[str, PooledAUC])

    async def answer_server(self) -> None:
        """At a site: do its part in each of the server's requests, until cancelled."""
        messenger = self._messenger
        while True:
            _, request = await messenger.take(_REQUEST, SERVER)
            number, ticket, senders = msgspec.convert(request, tuple[int, int | None, list[str]])
            topic = f"{_HISTOGRAMS} {number}"
            if ticket is not None:
                await messenger.send([self._adding_site], topic, messenger.withheld.take(ticket), "a score")
            if senders:
                scores = [(await messenger.take(topic, sender))[1] for sender in senders]
                if not all(isinstance(score, Score) for score in scores):
                    raise ProtocolError("a peer sent something other than a score to be pooled")
                aucs = _aucs_of([score.pooled for score in scores])
                await messenger.send([SERVER], f"{_ANSWER} {number}", aucs, "the pooled AUCs")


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
