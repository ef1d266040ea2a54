"""The AUC of all sites' cases, found by sums in which no label stands beside a score.

An AUC follows from the sum of the positive cases' ranks among all cases. So the sites add up, one sum after another:

1. their cases of each class, and their cases in 256 wide bins, whatever the class;
2. their cases in the parts of each bin that holds too many, again whatever the class, until none does;
3. the ranks of their positive cases, which each site reads from those totals.

Cases in one bin count as tied. A bin is split only if that could cost more than TOLERANCE, so the totals tell no more
of the scores than the promised accuracy takes. Every site derives each step from the totals so far, and none is asked.
"""

import math
from collections.abc import Awaitable, Callable, Generator, Sequence
from operator import mul
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import ProtocolError
from .histograms import BIN_BITS, Histogram

TOLERANCE = 0.001  # of an AUC
Counts: TypeAlias = NDArray[np.int64]
_WIDEST = 24  # bits of the first bins' width
_SPLIT = 4  # bits, at most, by which one step splits a bin. More would save steps, and tell each score more precisely
_LOW_BITS = 48  # of a sum of ranks, which is added in two parts, since with billions of voxels it overflows


class PooledAUC(NamedTuple):
    """An AUC over several sites."""

    value: float
    too_coarse: bool
    """Whether different scores in the finest bins could have moved it by more than TOLERANCE."""


class _Bins(NamedTuple):
    """Runs of a histogram's finest bins, in ascending order."""

    starts: Counts
    widths: Counts
    """As powers of two."""

    def counts_in(self, histogram: Histogram | None, rows: slice) -> Counts:
        """How many a site has in each, of what those rows of its histogram count."""
        if histogram is None:
            return np.zeros(len(self.starts), np.int64)
        numbers = histogram.bins << histogram.dropped_bits
        before = np.concatenate([[0], histogram.counts[rows].sum(axis=0).cumsum()])
        ends = self.starts + (1 << self.widths)
        counts: Counts = before[np.searchsorted(numbers, ends)] - before[np.searchsorted(numbers, self.starts)]
        return counts

    def split(self, bits: Counts) -> "_Bins":
        """Each bin's parts, of which it has 2 to the power of its `bits`."""
        parts = 1 << bits
        widths = np.repeat(self.widths - bits, parts)
        places = np.arange(len(widths)) - np.repeat(parts.cumsum() - parts, parts)
        return _Bins(np.repeat(self.starts, parts) + (places << widths), widths)

    def only(self, chosen: NDArray[np.bool_]) -> "_Bins":
        return _Bins(self.starts[chosen], self.widths[chosen])


_CASES = slice(0, 2)
_POSITIVE = slice(1, 2)
_FURTHER_SCORES = slice(2, 3)


def _all_bins(width: int) -> _Bins:
    starts = np.arange(-(1 << BIN_BITS - 1), 1 << BIN_BITS - 1, 1 << width, dtype=np.int64)
    return _Bins(starts, np.full(len(starts), width))


def _steps(histogram: Histogram | None) -> Generator[Counts, Counts, PooledAUC]:
    """Yield a site's input to each sum, and take its total. A site without a histogram gives zeros."""
    classes = histogram.class_sizes() if histogram else (0, 0)
    dropped = np.arange(BIN_BITS) == (histogram.dropped_bits if histogram else 0)
    first = yield np.concatenate([classes, dropped, _all_bins(_WIDEST).counts_in(histogram, _CASES)])
    negatives, positives = first[:2].tolist()
    if not negatives or not positives:
        return PooledAUC(math.nan, False)
    finest = int(np.flatnonzero(first[2 : 2 + BIN_BITS]).max(initial=0))
    bins = _all_bins(max(finest, _WIDEST))
    sizes = first[2 + BIN_BITS :].reshape(len(bins.starts), -1).sum(axis=1)
    _require(sizes.sum() == negatives + positives)

    # Each case of the rarer class is then tied with so few others that the AUC is off by less than TOLERANCE.
    most = max(int(2 * TOLERANCE * max(negatives, positives)), 1)
    bins, sizes = yield from _split_until(most, finest, bins, sizes, histogram)

    crowded = sizes > most
    doubled_ranks = 2 * sizes.cumsum() - sizes
    own = sum(map(mul, bins.counts_in(histogram, _POSITIVE).tolist(), doubled_ranks.tolist()))
    different = bins.only(crowded).counts_in(histogram, _FURTHER_SCORES) > 0
    last = yield np.concatenate([divmod(own, 1 << _LOW_BITS), different])
    rank_sum = (int(last[0]) << _LOW_BITS) + int(last[1])
    value = (rank_sum - positives**2) / (2 * negatives * positives)
    _require(0 <= value <= 1)

    unordered = ~crowded
    unordered[crowded] = (last[2:] > 0) | (finest > 0)
    return PooledAUC(value, _largest_error(sizes[unordered], negatives, positives) > TOLERANCE)


def _split_until(
    most: int, finest: int, bins: _Bins, sizes: Counts, histogram: Histogram | None
) -> Generator[Counts, Counts, tuple[_Bins, Counts]]:
    """Split each bin that holds more than `most` cases, as far as it can be. Returns the bins that have any."""
    in_haste = np.full(len(sizes), most == 1)
    while (chosen := (sizes > most) & (bins.widths > finest)).any():
        # Parts of about `most` cases are small enough. Where the last split parted nothing, the scores may all be tied.
        needed = np.ceil(np.log2(np.maximum(sizes, most) / most)).astype(np.int64)
        bits = np.minimum(np.where(in_haste, _SPLIT, needed), np.minimum(bins.widths - finest, _SPLIT)) * chosen
        parts = 1 << bits
        is_new = np.repeat(chosen, parts)
        bins = bins.split(bits)
        whole = np.repeat(sizes, parts)
        counted = whole.copy()
        counted[is_new] = yield bins.only(is_new).counts_in(histogram, _CASES)
        _require(np.array_equal(np.add.reduceat(counted, parts.cumsum() - parts), sizes))
        in_haste = ((counted == whole) | (most == 1))[counted > 0]
        bins = bins.only(counted > 0)
        sizes = counted[counted > 0]
    return bins, sizes


def _largest_error(sizes: Counts, negatives: int, positives: int) -> float:
    """By how much the order within bins of these sizes could move the AUC, whichever cases are positive."""
    halved = np.floor(sizes.astype(np.float64) ** 2 / 4).sum()
    pairs = min(float(halved), min(negatives, positives) * (int(sizes.max(initial=1)) - 1))
    return pairs / 2 / (negatives * positives)


def _require(holds: bool) -> None:
    if not holds:
        raise ProtocolError("the sites' counts for an AUC do not add up")


class _Calculation:
    """One site's way through the steps of one AUC."""

    def __init__(self, histogram: bytes) -> None:
        self._steps = _steps(Histogram.from_bytes(histogram) if histogram else None)
        self.input = next(self._steps)
        self.result: PooledAUC | None = None

    def take(self, total: Counts) -> None:
        _require(bool((total >= 0).all()))
        try:
            self.input = self._steps.send(total)
        except StopIteration as end:
            self.result = end.value


async def pool_aucs(histograms: Sequence[bytes], add: Callable[[Counts], Awaitable[Counts]]) -> list[PooledAUC]:
    """One site's part in pooling several AUCs, which share their sums. `add` returns the total of all sites' inputs.

    All sites list the same AUCs in the same order, with empty bytes for those that they lack.
    """
    calculations = [_Calculation(histogram) for histogram in histograms]
    while going := [calculation for calculation in calculations if calculation.result is None]:
        total = await add(np.concatenate([calculation.input for calculation in going]))
        ends = np.cumsum([len(calculation.input) for calculation in going])
        for calculation, part in zip(going, np.split(total, ends[:-1]), strict=True):
            calculation.take(part)
    return [calculation.result for calculation in calculations if calculation.result]


def pooled_auc(histograms: Sequence[bytes]) -> PooledAUC:
    """The same value as `pool_aucs` gives, where one process has all sites' histograms."""
    calculations = [_Calculation(histogram) for histogram in histograms]
    while calculations[0].result is None:
        total = np.sum([calculation.input for calculation in calculations], axis=0)
        for calculation in calculations:
            calculation.take(total)
    return calculations[0].result
