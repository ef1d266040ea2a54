"""From a round's updates to its model: who counts, with what weight, and by which strategy."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from ..errors import Error
from ..tensors.average import Offload, RefusedUpdate, Term, average
from ..tensors.frozen.split_model import FrozenPart, Split, SplitModel, packed_without, select, split_on
from ..tensors.layout import Layout, TensorError, layout_of
from ..tensors.merge import common_layout
from ..tensors.model import Model, source_of
from ..tensors.packed import Packed
from ..workflow.controller_base import AggregationRequest
from ..workflow.records import Score
from .record_checks import check_all_or_none_counted, check_same_tensors, nothing_to_use, weight_warnings
from .strategy_rule import StrategyRule, make_rule, names_without_state


class Aggregated(NamedTuple):
    """The outcome of a round's aggregation."""

    model: Packed
    contributors: dict[str, Score]
    strategy_state: Packed | None


class Omission(NamedTuple):
    """What an average passes over, because all updates have the same frozen part."""

    frozen: FrozenPart | None
    whole: Layout | None
    """With a frozen part: the updates' common layout, with that part's tensors."""
    skipped: frozenset[str]
    """The tensors that are not read. A frozen one that was trained in an earlier round is, to advance its state."""

    def rule_and_base(
        self, base: Packed | None, state: Packed | None, request: AggregationRequest
    ) -> tuple[StrategyRule | None, Packed | None]:
        """The rule for the tensors that are summed, and those tensors of the model that the round started from."""
        if base is None:
            return None, None
        rule = make_rule(request.strategy, base.layout, state, request.clip_norm is not None, self.skipped)
        return rule, packed_without(base, self.skipped) if self.skipped else base

    def whole_model(self, mean: Packed) -> Packed:
        """The new model, from the average of the tensors that were summed."""
        if self.frozen is None or self.whole is None:
            return mean
        if len(mean.layout.tensors) + len(self.frozen.layout.tensors) > len(self.whole.tensors):
            mean = packed_without(mean, self.frozen.layout.offsets)
        layout = layout_of(tuple(tensor._replace(unchanged=False) for tensor in self.whole.tensors))
        return SplitModel(layout, mean, self.frozen)


async def load_start(
    request: AggregationRequest, load: Callable[[Model], Awaitable[Packed]]
) -> tuple[Packed | None, Packed | None]:
    """Return the model that the round started from and the strategy's state, if the average needs them."""
    if request.strategy is None and request.clip_norm is None:
        return None, None
    if request.model is None:
        raise Error("a strategy and clip_norm need the model that the round started from")
    return await load(request.model), await source_of(request.state).load() if request.state else None


async def aggregate(
    request: AggregationRequest,
    *,
    site_order: Sequence[str],
    tolerant: bool,
    load: Callable[[Model], Awaitable[Packed]],
    offload: Offload,
    warn: Callable[[str, str | None], None],
    combine: Callable[[Sequence[Term]], Awaitable[tuple[Packed, Packed | None]]] | None = None,
) -> Aggregated:
    """Average the updates, always summing in `site_order` so that the result is the same to the bit.

    A `tolerant` job starts over without an update that is refused. Any other job fails. `combine` gives the new model
    and the strategy's state, where the numbers are not all read here.
    """
    updates = request.updates
    base, old_state = (None, None) if combine else await load_start(request, load)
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
            mean, state = await (combine(terms) if combine else _combine(terms, base, old_state, request, offload))
            return Aggregated(mean, scores, state)
        except RefusedUpdate as refusal:
            if not tolerant:
                raise
            scores[refusal.site] = Score(refused=refusal.reason)


async def _combine(
    terms: Sequence[Term], base: Packed | None, state: Packed | None, request: AggregationRequest, offload: Offload
) -> tuple[Packed, Packed | None]:
    """Return the new model and the strategy's new state. A frozen part that all share is passed on, and not read."""
    omission, base = await find_omission(terms, base, state, offload)
    rule, base = omission.rule_and_base(base, state, request)
    summed = [term._replace(source=select(term.source, omission.skipped)) for term in terms]
    mean = await average(summed, base, rule, request.clip_norm, offload)
    return omission.whole_model(mean), rule.state() if rule else None


async def find_omission(
    terms: Sequence[Term], base: Packed | None, state: Packed | None, offload: Offload
) -> tuple[Omission, Packed | None]:
    """Return what the average of these updates can pass over, and `base`, which is split on that part if it has it."""
    frozen = await _shared_frozen_part(terms)
    if frozen is not None and base is not None:
        split: SplitModel | None = await offload(split_on, base, frozen)
        frozen = frozen if split else None
        base = split or base
    if frozen is None:
        return Omission(None, None, frozenset()), base
    whole = common_layout(terms, base.layout if base else None)
    return Omission(frozen, whole, frozenset(frozen.layout.offsets.keys() & names_without_state(state, whole))), base


async def _shared_frozen_part(terms: Sequence[Term]) -> FrozenPart | None:
    """The frozen part of the updates, if they all have the same one."""
    sources = [term.source for term in terms if isinstance(term.source, Split)]
    if len(sources) < len(terms):
        return None
    first = sources[0]
    if any((s.digest, s.frozen.layout.tensors) != (first.digest, first.frozen.layout.tensors) for s in sources):
        return None
    try:
        part = await first.frozen.load()
    except TensorError as error:
        raise RefusedUpdate(terms[0].site, str(error)) from None
    assert isinstance(part, FrozenPart)  # `KnownParts.received` has seen to it
    return part


def _weights(scores: Mapping[str, Score], factors: Mapping[str, float]) -> dict[str, float]:
    return {site: (score.examples - score.rounded_up_by) * factors.get(site, 1) for site, score in scores.items()}
