"""From a round's updates to its model: who counts, with what weight, and by which strategy."""

from collections import Counter
from collections.abc import Mapping

from ..errors import Error
from ..tensors.average import Offload, RefusedUpdate, Term, average
from ..tensors.model import source_of
from ..tensors.packed import Packed
from ..workflow.records import Score, Update
from .record_checks import check_all_or_none_counted, nothing_to_use
from .strategy_rule import StrategyRule


async def aggregate(
    updates: Mapping[str, Update],
    tolerant: bool,
    offload: Offload,
    base: Packed | None = None,
    rule: StrategyRule | None = None,
    clip_norm: float | None = None,
    site_weights: Mapping[str, float] | None = None,
) -> tuple[Packed, dict[str, Score]]:
    """In a tolerant job, it starts over without an update that is refused."""
    scores, factors = {site: update.score for site, update in updates.items()}, site_weights or {}
    while True:
        weights = {site: (s.examples - s.rounded_up_by) * factors.get(site, 1) for site, s in scores.items()}
        terms = [Term(site, source_of(updates[site].model), weight) for site, weight in weights.items() if weight > 0]
        if not terms:
            raise Error(nothing_to_use(scores))
        try:
            check_same_tensors(scores)
            check_all_or_none_counted(scores, "updates")
            return await average(terms, base, rule, clip_norm, offload), scores
        except RefusedUpdate as refusal:
            if not tolerant:
                raise
            scores[refusal.site] = Score(refused=refusal.reason)


def check_same_tensors(scores: Mapping[str, Score]) -> None:
    """Updates may leave tensors out, if all leave out the same. Most sites are right, or else the fuller update."""
    kinds = Counter(score.omitted for score in scores.values() if isinstance(score, Score) and score.examples)
    if len(kinds) > 1:
        usual = max(kinds, key=lambda omitted: (kinds[omitted], -len(omitted)))
        site, own = next((site, s.omitted) for site, s in scores.items() if s.examples and s.omitted != usual)
        if missing := sorted(set(own) - set(usual)):
            raise RefusedUpdate(site, f"tensor {missing[0]!r} is missing")
        raise RefusedUpdate(site, f"tensor {min(set(usual) - set(own))!r} is one that the other sites leave out")
