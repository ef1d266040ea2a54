"""Adding up the histograms of AUCs under masks, so that the adding site sees only their total.

    each holder -> adding site:  the names of its AUCs, and how fine each one's bins are
    adding site -> each holder:  the bins to split          \\  as often as workflow/pooling/refinement.py needs,
    each holder -> adding site:  its counts there, masked   /  and then no bins, which ends it

Unlike a workflow's sums, these have no fixed cohort and no outbox. Tolerant jobs and stragglers change who has scored,
and a round that is run again scores another model. docs/metrics.md says what that leaves open.
"""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from ...errors import ProtocolError
from ...workflow.pooling.histograms import Histogram
from ...workflow.pooling.parts import PooledAUC
from ...workflow.pooling.refinement import Refinement, Split
from ...workflow.records import Score
from ..messenger import Messenger
from .pads import Seeds
from .rings import Ring
from .slots import hash_of

_COUNTS = Ring(64)
_FINEST = "fineness of histograms"
_SPLITS = "bins to split"
_MASKED = "masked histograms"


class MaskedHistograms:
    """A site's two parts in such sums, for the length of one view. Each sum has a `name` that is never used again."""

    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._seeds = Seeds(messenger, "histogram seeds")

    async def contribute(self, name: str, score: Score, holders: Sequence[str], adding_site: str) -> None:
        """Answer the adding site's questions about the histograms in `score`, until it has no more."""
        messenger = self._messenger
        histograms = {metric: Histogram.from_bytes(part.histogram) for metric, part in score.pooled.items()}
        finest = {metric: histogram.dropped_bits for metric, histogram in histograms.items()}
        await messenger.send([adding_site], f"{_FINEST} {name}", finest, "a score")
        pads = await self._seeds.pads(holders)
        for step in itertools.count():
            asked = await self._take(f"{_SPLITS} {name}", adding_site, dict[str, tuple[Any, int, int, bool]])
            if not asked:
                return
            splits = {metric: Split(*fields) for metric, fields in asked.items()}
            for metric, split in splits.items():
                split.check(histograms.get(metric))
            counts = [split.counts_in(histograms.get(metric)).ravel() for metric, split in splits.items()]
            vector = np.concatenate(counts).astype("<i8").view(np.uint8)
            # Sites that were asked different questions, as to single one of them out, add up to noise.
            question = [(metric, split.bins.astype("<i8").tobytes(), *split[1:]) for metric, split in splits.items()]
            pads.mask(vector, _COUNTS, hash_of("histograms", name, step, holders, question))
            await messenger.send([adding_site], f"{_MASKED} {name}", vector, "a score", of_sum=True)

    async def add_up(self, name: str, holders: Sequence[str], patience: float | None) -> dict[str, PooledAUC]:
        """Return the AUCs of the holders' scores. Raises TimeoutError if a step takes over `patience` seconds."""
        try:
            finest: dict[str, int] = {}
            async with asyncio.timeout(patience):
                for site in holders:
                    told = await self._take(f"{_FINEST} {name}", site, dict[str, Annotated[int, Meta(ge=0, le=31)]])
                    finest |= {metric: max(bits, finest.get(metric, 0)) for metric, bits in told.items()}
            refinements = {metric: Refinement(bits) for metric, bits in finest.items()}
            while splits := {metric: split for metric, r in refinements.items() if (split := r.next_split)}:
                async with asyncio.timeout(patience):
                    await self._refine(name, holders, splits, refinements)
        except TimeoutError:
            self._messenger.close(f"{_FINEST} {name}")
            self._messenger.close(f"{_MASKED} {name}")
            await self._ask(name, holders, {})
            raise
        await self._ask(name, holders, {})
        totals = {metric: refinement.total() for metric, refinement in refinements.items()}
        return {metric: PooledAUC(total.auc(), total.is_too_coarse()) for metric, total in totals.items()}

    async def _refine(
        self, name: str, holders: Sequence[str], splits: Mapping[str, Split], refinements: Mapping[str, Refinement]
    ) -> None:
        """Ask all holders one step's questions, and give each refinement the sum of their answers."""
        await self._ask(name, holders, splits)
        sizes = [rows * columns for rows, columns in (split.shape for split in splits.values())]
        total = np.zeros(sum(sizes), "<i8")
        for site in holders:
            vector = await self._take(f"{_MASKED} {name}", site, Any)
            if not isinstance(vector, np.ndarray) or (vector.dtype, vector.shape) != (np.uint8, (total.nbytes,)):
                raise ProtocolError(f"{site} sent counts that do not fit the bins of an AUC")
            _COUNTS.add(total.view(np.uint8), vector)
        if (total < 0).any():
            raise ProtocolError("the masks on the histograms of an AUC did not cancel")
        for (metric, split), counts in zip(splits.items(), np.split(total, np.cumsum(sizes)[:-1]), strict=True):
            refinements[metric].add(counts.reshape(split.shape))

    async def _ask(self, name: str, holders: Sequence[str], splits: Mapping[str, Split]) -> None:
        await self._messenger.send(holders, f"{_SPLITS} {name}", splits, "the bins of an AUC", of_sum=bool(splits))

    async def _take(self, topic: str, sender: str, kind: Any) -> Any:
        _, value = await self._messenger.take(topic, sender)
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ProtocolError(f"{sender} sent a malformed message about the histograms of an AUC") from None
