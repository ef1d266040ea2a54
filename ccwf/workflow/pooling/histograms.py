"""The histograms from which an AUC over all sites is computed, and their bins.

The bins are the same for every job, site and kind of score, so that sites need not agree on a range. A bin's number is
a 32-bit integer that grows with the score. There is one bin for each float32, and between 0.5 and 1 one for each
float32 distance from 1, since confident probabilities crowd there as they do near 0. A few thousand bins would not do:
in a small test set, one sick and one healthy patient in the same bin are an error of far more than 0.001.

The bins nest. Without its lowest bits, a bin's number is that of a wider bin which holds it. So a histogram that is too
large can be made coarser, and a sum of dense arrays can go from wide bins to narrow ones where they are crowded.
A histogram holds single patients' scores with their labels, and so never leaves its site.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import ProtocolError

MAX_BINS = 2**15  # that one histogram lists
BIN_BITS = 32
MAX_COUNT = 2**31 - 1
_STORED = np.dtype("<i4")
_LARGEST = 2.0**72  # larger scores share the last bin, which leaves numbers for the further bins below 1
_NEAREST_TO_ONE = 2.0**-54  # less than the distance of any other float64 from 1


class Histogram(NamedTuple):
    """The counts of scores in each bin that has any."""

    bins: NDArray[np.int64]
    """The bins' numbers, in ascending order."""
    counts: NDArray[np.int64]
    """Three rows: the negative cases, the positive ones, and how many different scores a bin holds beyond one."""
    dropped_bits: int = 0
    """How many of their lowest bits the bins' numbers have lost."""

    @classmethod
    def of(cls, positive: NDArray[np.bool_], scores: NDArray[np.float64]) -> Self:
        """Count each score, which must not be NaN, under its class."""
        values, position = np.unique(scores, return_inverse=True)
        by_class = [np.bincount(position[chosen], minlength=len(values)) for chosen in (~positive, positive)]
        counts = np.stack([*by_class, np.zeros(len(values), np.int64)])
        return cls(*_merged(_bins_of(values), counts)).limited_to(MAX_BINS)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read what `to_bytes` wrote in any process. Raises a ProtocolError if it is malformed."""
        if len(data) % (4 * _STORED.itemsize) == _STORED.itemsize:
            numbers = np.frombuffer(data, _STORED).astype(np.int64)
            rows = numbers[1:].reshape(4, -1)
            if 0 <= numbers[0] < BIN_BITS and (np.diff(rows[0]) > 0).all() and (rows[1:] >= 0).all():
                return cls(rows[0], rows[1:], int(numbers[0]))
        raise ProtocolError("the histogram of an AUC is malformed")

    def to_bytes(self) -> bytes:
        return np.concatenate([[self.dropped_bits], self.bins, self.counts.ravel()]).astype(_STORED).tobytes()

    def class_sizes(self) -> tuple[int, int]:
        """The numbers of negative and of positive cases."""
        return int(self.counts[0].sum()), int(self.counts[1].sum())

    def coarser(self, dropped_bits: int) -> Self:
        """The same counts, in bins whose numbers have lost `dropped_bits` bits in all."""
        bins = self.bins >> (dropped_bits - self.dropped_bits)
        return type(self)(*_merged(bins, self.counts), dropped_bits)

    def limited_to(self, bins: int) -> Self:
        """The finest form of this histogram that lists at most so many bins, which must be 2 or more."""
        histogram = self
        while len(histogram.bins) > bins:
            histogram = histogram.coarser(histogram.dropped_bits + 1)
        return histogram

    def auc(self) -> float:
        """The share of all pairs of a positive and a negative case in which the positive one scores higher.

        A pair in one bin counts half, as a tie does. Without both classes, the result is NaN.
        """
        negative, positive, _ = self.counts.astype(np.float64)
        pairs = negative.sum() * positive.sum()
        return float((positive * (np.cumsum(negative) - negative / 2)).sum() / pairs) if pairs else math.nan


def _merged(bins: NDArray[np.int64], counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """List each of the sorted `bins` once, with the sum of its columns of `counts`, which are of different scores."""
    if not len(bins):
        return bins, counts
    firsts = np.flatnonzero(np.diff(bins, prepend=bins[0] - 1))
    sums = np.add.reduceat(counts, firsts, axis=1)
    sums[2] += np.diff(firsts, append=len(bins)) - 1
    return bins[firsts], sums


def _bins_of(scores: NDArray[np.float64]) -> NDArray[np.int64]:
    """The number of each score's finest bin. Negative scores have negative numbers."""
    size = np.minimum(np.abs(scores), _LARGEST)
    bin_of_half = _rank(0.5)
    bin_of_one = 2 * bin_of_half - _rank(_NEAREST_TO_ONE)
    below_one = 2 * bin_of_half - _rank(np.maximum(1 - size, _NEAREST_TO_ONE))
    above_one = bin_of_one + _rank(size) - _rank(1.0)
    return np.select([scores < 0, scores <= 0.5, scores <= 1], [-_rank(size), _rank(size), below_one], above_one)


def _rank(values: Any) -> NDArray[np.int64]:
    """How many float32 numbers lie between 0 and each of `values`, none of which is negative. Its bits say that."""
    with np.errstate(under="ignore"):
        return np.asarray(values, np.float32).view(np.int32).astype(np.int64)
