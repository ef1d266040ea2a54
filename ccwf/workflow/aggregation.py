"""From a round's updates to its model: who counts, with what weight, and by which strategy."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from ..errors import Error
from ..tensors.average import Floats, Offload, RefusedUpdate, Term, average
from ..tensors.buffers import allocate
from ..tensors.layout import ITEM_SIZES, Layout, Range, Tensor, is_float, numpy_dtype
from ..tensors.model import source_of
from ..tensors.packed import CHUNK, Packed
from .record_checks import check_all_or_none_counted, nothing_to_use
from .records import Score, Update
from .strategy import Strategy

_STEP = "step"


class Stepper:
    """A strategy as a `Rule`. It reads the old state and writes a new one, so that a pass can start over."""

    def __init__(self, strategy: Strategy, base: Packed, state: Packed | None) -> None:
        self._strategy, self._base, self.reduce = strategy, base, strategy.reduce
        self.side_by_side = type(strategy).reduce is not Strategy.reduce
        self._starts: dict[str, tuple[int, int]] = {}  # for each dtype, its first byte and its first number
        count = 0
        for part in base.layout.ranges(CHUNK):
            if is_float(part.dtype):
                self._starts.setdefault(part.dtype, (part.offset, count))
                count += part.length // ITEM_SIZES[part.dtype]
        dtype = "float64" if "float64" in self._starts else "float32"
        layout = Layout([Tensor(_STEP, "int64", ()), *(Tensor(f"slot {s}", dtype, (count,)) for s in strategy.slots)])
        if state is not None and (difference := layout.difference(state.layout)):
            raise Error(f"the strategy's state does not fit the model: {difference}")
        self._old = state.views() if state else None
        self._step = int(self._old[_STEP]) if self._old else 0
        self._layout, self._data = layout, allocate(layout.nbytes)
        self._new = layout.views(self._data)
        self._new[_STEP][...] = self._step + 1

    def apply(self, part: Range, reduced: Floats) -> Floats:
        offset, start = self._starts[part.dtype]
        start += (part.offset - offset) // ITEM_SIZES[part.dtype]
        span, names = slice(start, start + reduced.size), {slot: f"slot {slot}" for slot in self._strategy.slots}
        state = {
            slot: self._old[name][span].astype(np.float64) if self._old else np.zeros(reduced.size)
            for slot, name in names.items()
        }
        current = self._base.data[part.offset : part.offset + part.length].view(numpy_dtype(part.dtype))
        applied = self._strategy.apply(current.astype(np.float64), reduced, state, self._step)
        for slot, name in names.items():
            self._new[name][span] = state[slot]
        return applied

    def state(self) -> Packed:
        return Packed(self._layout, self._data)


async def aggregate(
    updates: Mapping[str, Update],
    tolerant: bool,
    offload: Offload,
    base: Packed | None = None,
    rule: Stepper | None = None,
    clip_norm: float | None = None,
    site_weights: Mapping[str, float] | None = None,
) -> tuple[Packed, dict[str, Score]]:
    """In a tolerant job, it starts over without an update that is refused."""
    scores, factors = {site: update.score for site, update in updates.items()}, site_weights or {}
    while True:
        weights = {site: score.examples * factors.get(site, 1) for site, score in scores.items()}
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
