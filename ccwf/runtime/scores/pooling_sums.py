"""The sums by which the sites pool the AUCs of one set of scores.

each site -> adding site:  its counts, masked if messages are sealed
adding site -> each site:  the total, or None if it has given up waiting
"""

import asyncio
from collections.abc import Sequence

import numpy as np

from ...errors import ProtocolError
from ...workflow.pooling.ranks import Counts
from ..messenger import Messenger
from ..sums.pads import Seeds
from ..sums.rings import Ring, Vector
from ..sums.slots import hash_of

_RING = Ring(64)


class PoolingSums:
    """One site's part in the sums of one request to pool."""

    def __init__(
        self,
        messenger: Messenger,
        name: str,
        cohort: Sequence[str],
        adding_site: str,
        *,
        about: object,
        seeds: Seeds | None,
        patience: float | None,
    ) -> None:
        """No `name` is used twice in a view. `about` is all else that the sites must have been told alike."""
        self._messenger = messenger
        self._cohort = cohort
        self._adding_site = adding_site
        self._seeds = seeds
        self._patience = patience
        self._input_topic = f"{'masked' if seeds else 'unmasked'} counts of AUCs {name}"
        self._total_topic = f"total counts of AUCs {name}"
        self._context = hash_of("AUCs", name, cohort, about)

    async def add(self, counts: Counts) -> Counts:
        """Return the total of all sites' counts. Raises TimeoutError if one took longer than `patience` seconds."""
        vector = counts.astype("<i8").view(np.uint8)
        if self._messenger.site == self._adding_site:
            total = await self._add_up(vector)
        else:
            await self._mask(vector)
            masked = self._seeds is not None
            await self._messenger.send(
                [self._adding_site], self._input_topic, vector, "counts", of_sum=True, masked=masked
            )
            total = await self._take(self._total_topic, self._adding_site, vector.size)
        # Sites that were told different totals, as to single one of them out, add up to noise from here on.
        self._context = hash_of(self._context, total.tobytes())
        return total.view("<i8").astype(np.int64)

    async def _add_up(self, total: Vector) -> Vector:
        others = [site for site in self._cohort if site != self._adding_site]
        try:
            async with asyncio.timeout(self._patience):
                await self._mask(total)
                for site in others:
                    _RING.add(total, await self._take(self._input_topic, site, total.size))
        except TimeoutError:  # a second try without that site would show its counts, as the difference
            self._messenger.close(self._input_topic)
            await self._messenger.send(others, self._total_topic, None, "counts")
            raise
        await self._messenger.send(others, self._total_topic, total, "counts", of_sum=True)
        return total

    async def _mask(self, vector: Vector) -> None:
        if self._seeds:
            (await self._seeds.pads(self._cohort)).mask(vector, _RING, self._context)

    async def _take(self, topic: str, sender: str, size: int) -> Vector:
        _, vector = await self._messenger.take(topic, sender)
        if vector is None and sender == self._adding_site:
            raise TimeoutError
        if not isinstance(vector, np.ndarray) or (vector.dtype, vector.shape) != (np.uint8, (size,)):
            raise ProtocolError(f"{sender} sent counts that do not fit the bins of an AUC")
        return vector
