"""From a round's updates to its model: who counts, with what weight, and by which strategy."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from ..errors import Error
from ..tensors.average import Offload, RefusedUpdate, Term, average
from ..tensors.model import Model, source_of
from ..tensors.packed import Packed
from ..workflow.controller_base import AggregationRequest
from ..workflow.records import Score
from .record_checks import check_all_or_none_counted, check_same_tensors, nothing_to_use, weight_warnings
from .strategy_rule import make_rule


class Aggregated(NamedTuple):
    """The outcome of a round's aggregation."""

    model: Packed
    contributors: dict[str, Score]
    strategy_state: Packed | None


async def aggregate(
    request: AggregationRequest,
    *,
    site_order: Sequence[str],
    tolerant: bool,
    load: Callable[[Model], Awaitable[Packed]],
    offload: Offload,
    warn: Callable[[str, str | None], None],
) -> Aggregated:
    """Average the updates, always summing in `site_order` so that the result is the same to the bit.

    A `tolerant` job starts over without an update that is refused. Any other job fails.
    """
    updates = request.updates
    base = None
    rule = None
    if request.strategy is not None or request.clip_norm is not None:
        if request.model is None:
            raise Error("a strategy and clip_norm need the model that the round started from")
        base = await load(request.model)
        old_state = await source_of(request.state).load() if request.state else None
        rule = make_rule(request.strategy, base, old_state, clips=request.clip_norm is not None)

    scores = {site: updates[site].score for site in site_order if site in updates}
    for message, site in weight_warnings(scores, request.site_weights):
        warn(message, site)

    while True:
        weights = _weights(scores, request.site_weights)
        terms = [Term(site, source_of(updates[site].model), weight) for site, weight in weights.items() if weight > 0]
        if not terms:
            raise Error(nothing_to_use(scores))
        try:
            check_same_tensors(scores)
            check_all_or_none_counted(scores, "updates")
            mean = await average(terms, base, rule, request.clip_norm, offload)
            return Aggregated(mean, scores, rule.state() if rule else None)
        except RefusedUpdate as refusal:
            if not tolerant:
                raise
            scores[refusal.site] = Score(refused=refusal.reason)


def _weights(scores: Mapping[str, Score], factors: Mapping[str, float]) -> dict[str, float]:
    return {site: (score.examples - score.rounded_up_by) * factors.get(site, 1) for site, score in scores.items()}
