"""The sums of one secure round, in their order: who has data, the weights and peaks, and the update."""

from collections.abc import Awaitable, Callable, Sequence

from ...errors import Error
from ...storage.sum_journal import Slot
from ...tensors.fixed_point.figures import Figures
from ...workflow.records import Score
from ..shards.summing import Masking, SmallSum
from ..sums.exact_encoding import checked_arrays
from ..sums.outbox import UpdateStamp
from ..sums.summer import Summer


class MaskedSumming:
    """The `Summing` of a secure round at one site. Nothing leaves before the update is checked, and on the disk."""

    def __init__(
        self,
        summer: Summer,
        round: int,
        *,
        cohort: Sequence[str],
        floor: int,
        clip_norm: float | None,
        store: Callable[[Slot], Awaitable[UpdateStamp]],
    ) -> None:
        """`store` writes this site's update, given the round's next slot."""
        self._summer = summer
        self._round = round
        self._cohort = cohort
        self._floor = floor
        self._clip_norm = None if clip_norm is None else float(clip_norm)
        self._store = store
        self._stamp: UpdateStamp | None = None

    async def begin(self, figures: Figures) -> UpdateStamp:
        """Store the update, and fail unless enough sites have data to hide it. Each site applies its own floor."""
        checked_arrays(figures, len(self._cohort))  # an update that cannot be summed must not be stored for good
        self._stamp = stamp = await self._store(await self._summer.next_slot_in(self._round))
        totals = await self._summer.sum_from_update("sites with data", {"sites": stamp.has_data}, self._round, stamp)
        _check_floor(int(totals["sites"]), self._floor)
        return stamp

    async def small_sum(self, figures: Figures, score: Score | None) -> SmallSum:
        stamp = await self.begin(figures)
        # A workflow may have been told its clip_norm. A tiny one for all sites but one would leave that one in view.
        totals = await self._summer.sum_from_update(
            "weights and peaks", figures, self._round, stamp, settings=self._clip_norm
        )
        return SmallSum(totals, self._cohort, {})

    async def masking(self, description: bytes) -> Masking | None:
        assert self._stamp is not None  # since `small_sum` comes first
        pads, context = await self._summer.pads_for_update("update", description, self._round, self._stamp)
        if pads is None:
            return None
        return Masking(context, lambda part, ring, offset: pads.mask(part, ring, context, offset))

    async def refuse_for_good(self) -> None:
        await self._summer.refuse_for_good()


def _check_floor(with_data: int, floor: int) -> None:
    if with_data < floor:
        raise Error(
            f"a secure round needs {floor} sites with examples to train on, so that no site's update can be worked "
            f"out, and it has {with_data}. Give more sites data, and submit the job anew"
        )
