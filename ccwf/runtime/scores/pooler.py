"""Finding the AUCs of a set of scores before their record is committed, in a job that is not secure.

A score that is sent holds a ticket in place of its histograms, which stay at its site. Whoever has the tickets asks:

    asker -> each site:     the names of the AUCs, and that site's ticket if it has one
    all those sites:        the sums of workflow/pooling/ranks.py, through the adding site
    adding site -> asker:   the AUCs

A site that asks is the adding site itself. For the server the starting site is. Each site works that out for itself,
as it does whether the sums are masked, and over whom.

These sums have no outbox, as those of a secure job have. Here a round that is run again may have another model, and
the first attempt's inputs would give it the wrong AUC.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ...errors import Error, ProtocolError, SiteError
from ...gate.withheld_histograms import MAX_WITHHELD
from ...trust.credentials import SERVER
from ...workflow.pooling.parts import Part
from ...workflow.pooling.ranks import TOLERANCE, PooledAUC, pool_aucs, pooled_auc
from ...workflow.records import Evaluations, Round, Score
from ..messenger import Messenger
from ..sums.pads import Seeds
from ..sums.slots import hash_of
from .pooling_sums import PoolingSums

STRAGGLER_PATIENCE = 30.0  # seconds that one sum may take, in a workflow that leaves stragglers behind
FORMS = {"sum": "a ccwf.Sum", "mean": "a ccwf.Mean", "auc": "a ccwf.AUC", None: "a plain number"}
_REQUEST = "pool"  # no topic of a workflow can clash with these, since those are tuples
_ANSWER = "pooled"


class PoolingRequest(NamedTuple):
    """What an asker tells one site."""

    number: int
    names: list[str]
    ticket: int | None
    cohort: list[str]
    """The sites that take part, where that is the asker's choice and this site has to know."""


class Pooler:
    """One job process's part in pooling AUCs, for the length of one view."""

    def __init__(
        self,
        messenger: Messenger,
        live: Sequence[str],
        starting_site: str,
        *,
        sealed: bool,
        leaves_stragglers: bool,
        warn: Callable[[str, str | None], None],
    ) -> None:
        """`sealed` and `leaves_stragglers` follow from the signed job."""
        self._messenger = messenger
        self._live = live
        self._starting_site = starting_site
        self._seeds = Seeds(messenger, "seeds for AUCs") if sealed else None
        self._patience = STRAGGLER_PATIENCE if leaves_stragglers else None
        # Then no asker can have a site mask its counts among fewer. Without masks, there may be thousands of sites.
        self._all_take_part = sealed and not leaves_stragglers
        self._warn = warn
        self._requests = itertools.count()
        self._answers: dict[bytes, dict[str, PooledAUC]] = {}
        """The AUCs of the latest sets of tickets, since a site takes each ticket only once."""

    async def pool_record(self, record: Round | Evaluations) -> Round | Evaluations:
        """Return the record with every set of scores pooled, so that it holds no histogram."""
        if isinstance(record, Round) and record._is_of_several_models:  # so no site is asked for its histograms
            sets = [{site: _with_overall(s, {}) for site, s in scores.items()} for scores in record._score_sets()]
            return record._with_score_sets(sets)
        return record._with_score_sets([await self.pool(scores) for scores in record._score_sets()])

    async def pool(self, scores: Mapping[str, Score]) -> dict[str, Score]:
        """Return the sites' scores of one model, with each AUC's overall value in place of its histograms."""
        if not any(score.pooled for score in scores.values()):
            return dict(scores)
        counted = {site: score for site, score in scores.items() if score.examples}
        _check_same_kinds(counted)
        if tickets := _tickets_in(counted):
            aucs = await self._aucs_for(tickets, counted)
        else:
            aucs = _aucs_of_whole(counted)
        for name, auc in aucs.items():
            if warning := auc_warning(name, auc):
                self._warn(warning, None)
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
            self._answers[key] = await self._ask_sites(tickets | own, _unpooled_names(scores))
            if len(self._answers) > MAX_WITHHELD:
                del self._answers[next(iter(self._answers))]
        return self._answers[key]

    async def _ask_sites(self, tickets: dict[str, int], names: list[str]) -> dict[str, PooledAUC]:
        """Have the sites pool those AUCs of the scores with these tickets."""
        messenger = self._messenger
        number = next(self._requests)
        adding_site = self._adding_site_for(messenger.site)
        cohort = [site for site in self._live if self._all_take_part or site in tickets or site == adding_site]
        for site in cohort:
            has_to_know = not self._all_take_part and (self._seeds or site == adding_site)
            request = PoolingRequest(number, names, tickets.get(site), cohort if has_to_know else [])
            await messenger.send([site], _REQUEST, tuple(request), "a request to pool")
        _, aucs = await messenger.take(f"{_ANSWER} {number}", adding_site)
        return msgspec.convert(aucs, dict[str, PooledAUC])

    def _adding_site_for(self, asker: str) -> str:
        return self._starting_site if asker == SERVER else asker

    async def answer_requests(self) -> None:
        """At a site: do its part in each request to pool, until cancelled. Requests may overlap."""
        latest: dict[str, int] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                asker, fields = await self._messenger.take(_REQUEST, None)
                request = msgspec.convert(fields, PoolingRequest)
                # The number is part of what the pads depend on, and no pad may cover two inputs.
                if request.number <= latest.get(asker, -1):
                    raise ProtocolError(f"{asker} repeated a request to pool")
                latest[asker] = request.number
                score = Score() if request.ticket is None else self._messenger.withheld.take(request.ticket)
                group.create_task(self._take_part(asker, request, _histograms_in(score)))

    async def _take_part(self, asker: str, request: PoolingRequest, histograms: Mapping[str, bytes]) -> None:
        own = self._messenger.site
        adding_site = self._adding_site_for(asker)
        named = {*request.cohort, own, adding_site}
        sums = PoolingSums(
            self._messenger,
            f"{request.number} for {asker}",
            self._live if self._all_take_part else [site for site in self._live if site in named],
            adding_site,
            about=request.names,
            seeds=self._seeds,
            patience=self._patience,
        )
        try:
            pooled = await pool_aucs([histograms.get(name, b"") for name in request.names], sums.add)
            aucs = dict(zip(request.names, pooled, strict=True))
        except TimeoutError:
            aucs = {}
        if own == adding_site:
            if not aucs:
                problem = "a site stopped answering after its score"
                self._warn(f"an AUC has no overall value in some rounds, since {problem}", None)
            await self._messenger.send([asker], f"{_ANSWER} {request.number}", aucs, "the pooled AUCs")


def auc_warning(name: str, auc: PooledAUC) -> str | None:
    """What the job's author should know of a pooled AUC, if anything."""
    if math.isnan(auc.value):
        return f"the AUC {name!r} is not defined, since the sites together have only one class"
    if auc.too_coarse:
        advice = "Give scores that lie further apart, such as logits"
        return f"the AUC {name!r} may be off by over {TOLERANCE}: too many scores share a bin. {advice}"
    return None


def _histograms_in(score: Score) -> dict[str, bytes]:
    return {name: part.histogram for name, part in score.pooled.items() if part.histogram}


def _tickets_in(scores: Mapping[str, Score]) -> dict[str, int]:
    return {
        site: part.ticket for site, score in scores.items() for part in score.pooled.values() if part.ticket is not None
    }


def _unpooled_names(scores: Mapping[str, Score]) -> list[str]:
    parts = (item for score in scores.values() for item in score.pooled.items())
    return list(dict.fromkeys(name for name, part in parts if part.kind == "auc" and part.overall is None))


def _aucs_of_whole(scores: Mapping[str, Score]) -> dict[str, PooledAUC]:
    """The AUCs of scores that have never left this process."""
    by_name: dict[str, list[bytes]] = {}
    for score in scores.values():
        for name, histogram in _histograms_in(score).items():
            by_name.setdefault(name, []).append(histogram)
    return {name: pooled_auc(histograms) for name, histograms in by_name.items()}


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
            own_class, other_class = (FORMS[given.kind if given else None] for given in (part, first))
            if own_class != other_class:
                raise SiteError(site, f"the metric {name!r} is {own_class} here, and {other_class} at {first_site}")
            if part and first and (part.overall is None) != (first.overall is None):
                raise Error(f"only some of the scores with the AUC {name!r} have been pooled. Pool them all at once")
