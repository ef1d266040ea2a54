"""The sum of the sites' histograms, found by sums of dense arrays, which can be masked.

A histogram lists a few of 2^32 bins, and which ones is the secret. So all sites count their scores in the same few wide
bins. Each bin in which the total has both classes is split and counted again, until none is left or the bins are the
finest. The order of scores within any other bin does not matter, so the AUC is that of the whole histograms.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import ProtocolError
from .histograms import Histogram

_SIGN_ONLY = 31  # dropped bits, which leave the bins -1 and 0
_FIRST_BITS = 7
_BITS = 4  # by which a later step splits a bin. More would save steps, and tell each score more precisely
_MANY_BINS = 1024  # beyond which a step splits them by half as many bits, to keep its arrays small
MAX_COUNTS = 2**24  # in one step of one AUC


class Split(NamedTuple):
    """One step's question to the sites: how many scores of each class lie in each part of these bins?"""

    bins: NDArray[np.int64]
    """In ascending order."""
    bits: int
    """Each bin has 2 to the power of this many parts."""
    dropped_bits: int
    """How many bits the numbers of those parts have lost."""
    is_last: bool
    """Whether some site has no finer bins. The answer then has a third row, which shows bins with different scores."""

    @property
    def shape(self) -> tuple[int, int]:
        return 3 if self.is_last else 2, len(self.bins) << self.bits

    def check(self, histogram: Histogram | None) -> None:
        """Refuse a question from a peer that the histogram cannot answer."""
        bins = self.bins
        finest = histogram.dropped_bits if histogram else 0
        if not (
            isinstance(bins, np.ndarray)
            and bins.dtype == np.int64
            and bins.ndim == 1
            and 0 <= self.bits <= _FIRST_BITS
            and finest <= self.dropped_bits <= _SIGN_ONLY
            and 0 < self.shape[1] <= MAX_COUNTS
        ):
            raise ProtocolError("a peer asked for bins that no histogram has")

    def counts_in(self, histogram: Histogram | None) -> NDArray[np.int64]:
        """A site's answer. With no histogram, it is all zeros."""
        counts = np.zeros(self.shape, np.int64)
        if histogram is not None:
            parts = histogram.coarser(self.dropped_bits)
            if self.dropped_bits:  # a wide bin may hold different scores, even if each site has only one there
                parts.counts[2] += 1
            asked = np.isin(parts.bins >> self.bits, self.bins)
            wide, within = np.divmod(parts.bins[asked], 1 << self.bits)
            counts[:, (np.searchsorted(self.bins, wide) << self.bits) + within] = parts.counts[: len(counts), asked]
        return counts


class Refinement:
    """The total of one AUC's histograms, as far as the adding site has found it."""

    def __init__(self, finest: int) -> None:
        """`finest` is the largest `dropped_bits` of the sites' histograms."""
        self._finest = finest
        self._bins: list[NDArray[np.int64]] = []  # of each step, those that are not split, under their finest numbers
        self._counts: list[NDArray[np.int64]] = []
        self.next_split: Split | None = self._split(np.array([-1, 0], np.int64), _SIGN_ONLY, _FIRST_BITS)
        """None once the total is complete."""

    def add(self, counts: NDArray[np.int64]) -> None:
        """Take the sum of the sites' answers to `next_split`."""
        split = self.next_split
        assert split is not None
        bins = ((split.bins[:, None] << split.bits) + np.arange(1 << split.bits)).ravel()
        rows = np.zeros((3, len(bins)), np.int64)
        rows[: len(counts)] = counts
        if split.is_last and split.dropped_bits:
            rows[2] -= 1  # `counts_in` has counted the bin's first score too
        mixed = (rows[0] > 0) & (rows[1] > 0) & (not split.is_last)
        settled = rows[:2].any(axis=0) & ~mixed
        self._bins.append(bins[settled] << (split.dropped_bits - self._finest))
        self._counts.append(rows[:, settled])
        bits = _BITS if mixed.sum() <= _MANY_BINS else _BITS // 2
        self.next_split = self._split(bins[mixed], split.dropped_bits, bits) if mixed.any() else None

    def total(self) -> Histogram:
        """A histogram with the AUC of the sites' together. The scores of a bin that was not split are at its start."""
        bins = np.concatenate(self._bins)
        order = np.argsort(bins)
        return Histogram(bins[order], np.concatenate(self._counts, axis=1)[:, order], self._finest)

    def _split(self, bins: NDArray[np.int64], dropped_bits: int, bits: int) -> Split:
        finer = max(dropped_bits - bits, self._finest)
        return Split(bins, dropped_bits - finer, finer, is_last=finer == self._finest)
